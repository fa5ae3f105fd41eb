"""The errors of an import, and the line of the user's code that they point at."""

import re
from pathlib import Path

import torch

from ...errors import Error

_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]))


class ConversionError(Error, ValueError):
    """`from_torch` cannot give a module that computes what PyTorch does."""


class Refusal(Exception):
    """The reason alone. Whoever catches it knows the operator and the line."""


def users_line(stack: str) -> str:
    """The innermost frame of a formatted stack that is neither PyTorch's nor ours, as a phrase."""
    frames = re.findall(r'File "(.*)", line (\d+).*(?:\n    (.*))?', stack)
    own = [f" at {file}:{line}" + f" (`{code}`)" * bool(code) for file, line, code in frames if _is_users(file)]
    return own[-1] if own else ""


def _is_users(file: str) -> bool:
    return not file.startswith((*_LIBRARIES, "<eval_with_key>"))
