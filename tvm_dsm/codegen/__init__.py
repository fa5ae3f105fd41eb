"""Writes TIRx from Python, and has TVM compile it."""
