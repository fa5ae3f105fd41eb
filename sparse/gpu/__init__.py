"""Sparse products on a GPU."""
