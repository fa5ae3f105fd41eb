"""The layouts that a checkpoint's `quantization_config` declares. Whatever else would change its meaning is refused."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ...errors import FormatError
from .layouts import Awq, Bytes, Gptq, Layout, PackQuantized

Config = Mapping[str, Any]

_FORMATS = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized")


def declared_layouts(config: Config) -> list[Layout]:
    method = _allowed(config, "quant_method", None, *_READERS)
    return list(dict.fromkeys(_READERS[method](config)))


def _allowed(config: Config, key: str, default: Any, *values: Any) -> Any:
    value = default if config.get(key) is None else config[key]
    if (value := value.lower() if isinstance(value, str) else value) not in values:
        raise FormatError(f"The checkpoint's {key} is {value!r}, and we read {' or '.join(map(repr, values))}.")
    return value


def _fp8(config: Config) -> Iterator[Layout]:
    _allowed(config, "fmt", "e4m3", "e4m3")
    if block := config.get("weight_block_size"):
        yield Bytes("weight_scale_inv", (block[0], block[1]))
    else:
        yield from (Bytes(name, (rows, 0)) for name in ("weight_scale", "weight_scale_inv") for rows in (0, 1))


def _gptq(config: Config) -> Iterator[Layout]:
    version = _allowed(config, "checkpoint_format", config.get("format") or "gptq", "gptq", "gptq_v2")
    _allowed(config, "is_marlin_format", False, False)
    _refuse(config, "rotation", "adapter")
    for own in (config, *({**config, **each} for each in (config.get("dynamic") or {}).values())):
        bits, group = _allowed(own, "bits", None, 4, 8), max(0, own.get("group_size", 128))
        yield Gptq(bits, group, int(version == "gptq"), True)
        if not own.get("desc_act"):
            yield Gptq(bits, group, int(version == "gptq"), False)


def _awq(config: Config) -> Iterator[Layout]:
    _allowed(config, "bits", 4, 4)
    _allowed(config, "version", config.get("format") or "gemm", "gemm")
    _allowed(config, "zero_point", True, True)
    _allowed(config, "backend", "auto", "auto", "autoawq")
    yield Awq(max(0, config.get("group_size", 128)))


def _compressed_tensors(config: Config) -> Iterator[Layout]:
    _refuse(config, "transform_config", "moe_sparsity_config")
    _allowed(config.get("sparsity_config") or {}, "format", "dense", "dense")
    for group in (config.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        form = _allowed(group, "format", config.get("format"), *_FORMATS)
        strategy = _allowed(weights, "strategy", None, "tensor", "channel", "group", "block")
        size, has_zeros = weights["group_size"] if strategy == "group" else 0, not weights.get("symmetric", True)
        _refuse(weights, "sub_block_structure")
        if form == "pack-quantized":
            bits, _ = _allowed(weights, "num_bits", None, 4, 8), _allowed(weights, "type", "int", "int")
            _allowed(weights, "strategy", None, "channel", "group")
            yield PackQuantized(bits, size, has_zeros, weights.get("actorder") in (True, "group", "dynamic"))
        else:
            rows, cols = weights["block_structure"] if strategy == "block" else (int(strategy != "tensor"), size)
            dtype = torch.int8 if _allowed(weights, "type", "int", "int", "float") == "int" else torch.float8_e4m3fn
            yield Bytes("weight_scale", (rows, cols), (dtype,), has_zeros)


def _refuse(config: Config, *keys: str) -> None:
    for key in filter(config.get, keys):
        raise FormatError(f"The checkpoint has a {key}, which we do not apply.")


_READERS = {"fp8": _fp8, "compressed-tensors": _compressed_tensors, "gptq": _gptq, "awq": _awq}
