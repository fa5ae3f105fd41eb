"""Predicts how long a plan takes."""
