"""The `tvm-dsm` command. docs/command.md describes it."""

from .app import main

__all__ = ["main"]
