"""Puts the parts together into the kernels of each plan."""
