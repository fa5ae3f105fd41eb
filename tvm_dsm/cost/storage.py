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
from .modalities import Embedding
from .prior import Correction, Prior
from .ranker import Ranker

FORMAT = 1
_MANIFEST = "manifest.json"
_MAX_BYTES = 1 << 28  # unpacked
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, LookupError, TypeError, ValueError, RuntimeError)


def write(path: Path, prior: Prior, extras: dict[str, Any]) -> None:
    """An earlier file stays whole until the new one is."""
    manifest = {
        "format": FORMAT,
        "stages": [{"features": stage.ranker.names, "spaces": stage.versions} for stage in prior.stages],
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
            stages = tuple(
                Correction(Ranker.from_bytes(stage["features"], archive.read(f"stage{i}.ubj")), tuple(stage["spaces"]))
                for i, stage in enumerate(manifest["stages"])
            )
            return Prior(stages, Embedding(*(np.array(each, float) for each in manifest["embedding"]))), manifest
    except FormatError:
        raise
    except OSError as error:
        raise FormatError(f"Cannot read the cost model {path}: {error.strerror or error}.") from None
    except _DAMAGE as error:
        raise FormatError(f"{path} is not a whole cost model of tvm_dsm: {str(error)[:200]}") from None
