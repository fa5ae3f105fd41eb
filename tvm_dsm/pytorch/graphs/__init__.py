"""Sparse programs on a graph that is new at each call, and PyTorch Geometric's layers on top of them."""
