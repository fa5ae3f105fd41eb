"""Reads a target in any of the spellings that users know."""

import json
import os
import re
from typing import Any

import tvm
from tvm.target import Target

from ..errors import TargetError
from . import driver
from .device import H100, Device, gpu_of_model

HOPPER = driver.HOPPER
_EXAMPLES = 'Use "cuda -arch=sm_90a" for an H100, or "llvm" for this CPU.'
_ARCHITECTURES = (75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121)  # what CUDA 13 compiles for


def parse_target(target: str | dict[str, Any] | Target) -> Target:
    """A complete Target: plain "llvm" is this CPU, and plain "cuda" is the GPU here, or else Hopper."""
    try:
        config = _config(target)
        kind = config.get("kind")
        if kind == "cuda":
            config["arch"] = _architecture(config.get("arch"))
            return Target(config, host=config.pop("host", "llvm"))
        if kind == "llvm":
            if "mcpu" not in config and "mtriple" not in config:
                config["mcpu"] = tvm.target.codegen.llvm_get_system_cpu()
            config.setdefault("num-cores", usable_cores())
            return Target(config)
    except (ValueError, TypeError, RuntimeError) as error:
        raise TargetError(f"Cannot read the target {target!r}: {error}. {_EXAMPLES}") from None
    raise TargetError(f"Unknown target {target!r}. {_EXAMPLES}")


def cores_of(target: Target) -> int:
    return int(target.attrs.get("num-cores", usable_cores()))


def vector_bytes(target: Target) -> int:
    """Of a CPU's widest registers."""
    sizes = {"avx512f": 64, "avx": 32}
    return next((size for name, size in sizes.items() if tvm.target.codegen.target_has_features(name, target)), 16)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def gpu_architecture(target: Target) -> str | None:
    return str(target.attrs["arch"]) if target.kind.name == "cuda" else None


def identity(target: Target) -> tuple[str, ...]:
    """What must agree for a time measured on one target to hold for another."""
    if target.kind.name != "cuda":
        return (target.kind.name, *(str(target.attrs.get(key)) for key in ("mcpu", "mattr", "num-cores")))
    model = str(target.attrs.get("model", H100.model))  # a record that names none is an H100's
    return ("cuda", str(target.attrs.get("arch")), *[model] * (model != H100.model))


def with_model(target: Target, gpu: Device) -> Target:
    """The target that records get: it names the GPU's model."""
    return Target(_config(target) | {"model": gpu.model}) if gpu_architecture(target) else target


def with_plain_host(target: Target) -> Target:
    """For kernels that are timed in a CUDA graph, whose host code runs once and need not be optimised."""
    config = _config(target)
    return Target(config | {"host": config["host"] | {"opt-level": 0}}) if gpu_architecture(target) else target


def gpu_of(target: Target) -> Device:
    """The GPU that a target is planned for. The stand-in serves a CPU's, so that CUDA is not started for it."""
    return gpu_of_model(target.attrs.get("model")) if gpu_architecture(target) else H100


def _config(target: object) -> dict[str, Any]:
    if isinstance(target, Target):
        return json.loads(str(target))
    if isinstance(target, dict):
        return dict(target)
    if not isinstance(target, str) or not target.strip():
        raise TypeError("it must be a string, a dict or a Target")
    if target.lstrip().startswith("{"):
        return json.loads(target)
    kind, *options = target.split()
    if "/" in kind and not options:  # a tag, such as nvidia/nvidia-h100
        return _config(Target(kind))
    config: dict[str, Any] = {"kind": kind}
    for option in options:
        name, equals, value = option.lstrip("-").partition("=")
        if not equals:
            raise ValueError(f"{option} is not of the form -name=value")
        listed = name in ("mattr", "keys", "libs")
        config[name] = value.split(",") if listed else int(value) if value.isdigit() else value
    return config


def _architecture(name: str | None) -> str:
    if name is None:
        version = driver.compute_version(driver.current_index())
        name = f"sm_{version[0]}{version[1]}" if version else HOPPER
    match = re.fullmatch(r"sm_(\d+)[af]?", str(name))
    if not match or int(match[1]) not in _ARCHITECTURES:
        raise ValueError(f"{name} is not a GPU architecture that CUDA 13 knows")
    return HOPPER if name == "sm_90" else name  # every sm_90 chip has the "a" instructions
