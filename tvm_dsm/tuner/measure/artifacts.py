"""Built candidates in the cache folder, so that no run builds what another has."""

import fnmatch
import functools
import hashlib
import importlib.metadata
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import tvm
from tvm.target import Target

from ...codegen.compiler import generate
from ...codegen.host import Program
from ...runtime import binary
from ...runtime.folders import cache_folder, trim


def artifact_folder(fallback: Path) -> Path:
    """`fallback` serves when the cache cannot be written."""
    folder = cache_folder().absolute() / "candidates"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        trim(folder)
    except OSError:
        return fallback
    return folder if os.access(folder, os.W_OK) else fallback


def artifact_name(identity: str, target: Target) -> str:
    return hashlib.sha256(f"{generator_digest()} {_compiler()} {target} {identity}".encode()).hexdigest()[:32]


def build_artifact(lower: Callable[[], Program], target: Target, path: Path) -> None:
    """The folder appears whole, or not at all."""
    # The bench's arrays are right by construction, and the checks are most of the host code to compile.
    with tvm.transform.PassContext(config={"tirx.disable_assert": True}):
        built = generate(lower(), target)
    with tempfile.TemporaryDirectory(dir=path.parent) as beside:
        binary.stash(built, Path(beside, "built"))
        try:
            Path(beside, "built").rename(path)
        except OSError:
            if not path.is_dir():  # or else another process was faster
                raise


@functools.cache
def _compiler() -> list[str]:
    return [package.version for package in importlib.metadata.distributions(name="nvidia-cuda-nvrtc")]


@functools.cache
def generator_digest() -> str:
    """Changes with any of our code, and so with whatever a candidate is made or measured by."""
    digest = hashlib.sha256(tvm.__version__.encode())
    for folder, _, names in sorted(os.walk(Path(__file__).parents[2], followlinks=True)):
        for name in sorted(fnmatch.filter(names, "*.py")):
            digest.update(Path(folder, name).read_bytes())
    return digest.hexdigest()
