"""Built candidates in the cache folder, so that no run builds what another has."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import tvm
from tvm.target import Target

from ...codegen.compiler import generate
from ...codegen.host import Program
from ...runtime import binary
from ...runtime.folders import cache_folder, trim

_SEAL = "sha256"


def artifact_name(identity: str, target: Target) -> str:
    return hashlib.sha256(f"{generator_digest()} {_compiler()} {target} {identity}".encode()).hexdigest()[:32]


def cached_artifact(name: str) -> Path | None:
    """None unless it is whole: a crash may have cut its files short."""
    path = _cached(name)
    with contextlib.suppress(OSError):
        if (path / _SEAL).read_bytes() == _digest(path):
            return path
    return None


def build_artifact(lower: Callable[[], Program], target: Target, name: str, spare: Path) -> Path:
    """A folder for `unstash`. It is made under `spare`, and stays there if the cache is full or read-only."""
    # The bench's arrays are right by construction, and the checks are most of the host code to compile.
    with tvm.transform.PassContext(config={"tirx.disable_assert": True}):
        built = generate(lower(), target)
    binary.stash(built, made := Path(tempfile.mkdtemp(dir=spare), name))
    (made / _SEAL).write_bytes(_digest(made))
    with contextlib.suppress(OSError):
        (path := _cached(name)).parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as beside:
            shutil.copytree(made, Path(beside, name))
            if path.exists() and not cached_artifact(name):
                path.rename(Path(beside, "damaged"))
            Path(beside, name).rename(path)  # it fails if another process was faster
        shutil.rmtree(made.parent)
        if name.startswith("0"):  # one in 16, since listing a full folder is slow
            trim(path.parent)
    return made if made.exists() else _cached(name)


def _cached(name: str) -> Path:
    return cache_folder().absolute() / "candidates" / name


def _digest(folder: Path) -> bytes:
    files = sorted(path for path in folder.iterdir() if path.name != _SEAL)
    return hashlib.sha256(b"".join(path.name.encode() + path.read_bytes() for path in files)).hexdigest().encode()


@functools.cache
def _compiler() -> list[str]:
    return [package.version for package in importlib.metadata.distributions(name="nvidia-cuda-nvrtc")]


@functools.cache
def generator_digest() -> str:
    """Changes with any of our code, and so with whatever a candidate is made or measured by."""
    digest = hashlib.sha256(tvm.__version__.encode())
    for folder, _, names in sorted(os.walk(Path(__file__).parents[2], followlinks=True)):
        for name in sorted(name for name in names if name.endswith((".py", ".ll"))):
            digest.update(Path(folder, name).read_bytes())
    return digest.hexdigest()
