"""Predicts a candidate's time: an analytical estimate, trained rankers on top, and then the task's own trials."""

from .model import MultimodalModel

__all__ = ["MultimodalModel"]
