"""Finds linear layers and chains in a model's graph, whichever framework it comes from, and states them in TensorIR."""
