"""Sparse products."""
