"""Translates a model's graph, whichever framework it comes from, for the partitioner. Its parts are the layers."""
