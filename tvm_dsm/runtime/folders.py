"""Where tvm_dsm keeps things between runs."""

import os
import shutil
from pathlib import Path

import platformdirs

CACHE_VARIABLE = "TVM_DSM_CACHE"
MAX_CACHED = 20_000


def cache_folder() -> Path:
    return Path(os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("tvm_dsm"))


def trim(folder: Path) -> None:
    """Past the limit, the older half of its entries goes."""
    if len(names := os.listdir(folder)) > MAX_CACHED:
        for path in sorted((folder / name for name in names), key=os.path.getmtime)[: len(names) // 2]:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)
