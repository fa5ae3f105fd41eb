"""A cost model's file: a ZIP archive of one JSON manifest, and each stage's trees in XGBoost's UBJSON."""

import json
import lzma
import os
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import FormatError
from .encoder import Encoder
from .modalities import Embedding
from .prior import Correction, Policy, Prior
from .ranker import Ranker

FORMAT = 1
_MANIFEST = "manifest.json"
_DECIMALS = 3
_MAX_BYTES = 1 << 28  # unpacked
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, LookupError, TypeError, ValueError, RuntimeError)


def write(path: Path, prior: Prior, extras: dict[str, Any]) -> None:
    """An earlier file stays whole until the new one is."""
    manifest = {
        "format": FORMAT,
        "stages": list(map(_about, prior.stages)),
        "policies": {kind: [x.decisions, list(map(_listed, x.weights))] for kind, x in prior.policies.items()},
        "embedding": [prior.embedding.mean.tolist(), prior.embedding.directions.tolist()],
        **extras,
    }
    members = {_MANIFEST: json.dumps(manifest).encode()}
    members |= {f"stage{i}.ubj": stage.ranker.to_bytes() for i, stage in enumerate(prior.stages)}
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as beside:
            with zipfile.ZipFile(Path(beside, "model"), "w") as archive:
                for name, content in members.items():
                    archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_LZMA)
            os.replace(Path(beside, "model"), path)
    except OSError as error:
        raise FormatError(f"Cannot save the cost model as {path}: {error.strerror}.") from None


def read(path: Path) -> tuple[Prior, dict[str, Any]]:
    """The prior, and the whole manifest."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_BYTES:
                raise FormatError(f"{path} unpacks to more than {_MAX_BYTES >> 20} MiB, the limit for a cost model.")
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["format"] > FORMAT:
                raise FormatError(
                    f"{path} has format {manifest['format']}, and this release reads {FORMAT}. Upgrade tvm_dsm."
                )
            stages = tuple(_stage(each, archive.read(f"stage{i}.ubj")) for i, each in enumerate(manifest["stages"]))
            policies = {
                kind: Policy(list(map(str, decisions)), list(map(_array, weights)))
                for kind, (decisions, weights) in dict(manifest.get("policies", {})).items()
            }
            return Prior(stages, Embedding(*map(_array, manifest["embedding"])), policies), manifest
    except FormatError:
        raise
    except OSError as error:
        raise FormatError(f"Cannot read the cost model {path}: {error.strerror or error}.") from None
    except _DAMAGE as error:
        raise FormatError(f"{path} is not a whole cost model of tvm_dsm: {str(error)[:200]}") from None


def _about(stage: Correction) -> dict[str, Any]:
    about: dict[str, Any] = {"features": stage.ranker.names, "spaces": stage.versions}
    if encoder := stage.encoder:
        about["encoder"] = [encoder.names, {name: _listed(each) for name, each in encoder.weights.items()}]
    return about


def _stage(about: dict[str, Any], trees: bytes) -> Correction:
    encoder = None
    if "encoder" in about:
        names, weights = about["encoder"]
        encoder = Encoder(tuple(names), {name: _array(each) for name, each in dict(weights).items()})
        encoder.predict([{}], {})  # raises if its arrays do not fit together
    return Correction(Ranker.from_bytes(about["features"], trees), tuple(about["spaces"]), encoder)


def _listed(weights: np.ndarray) -> list:
    return weights.astype(float).round(_DECIMALS).tolist()


def _array(listed: list) -> np.ndarray:
    return np.array(listed, float)
