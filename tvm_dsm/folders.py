"""Where tvm_dsm keeps things between runs."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """`TVM_DSM_CACHE`, or else the user's cache folder."""
    return Path(os.environ.get("TVM_DSM_CACHE") or platformdirs.user_cache_dir("tvm_dsm"))
