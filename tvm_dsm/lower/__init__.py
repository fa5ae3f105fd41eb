"""Turns a scheduled function into TIRx, from parts that each own one mechanism, and compiles it."""
