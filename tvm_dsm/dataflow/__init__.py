"""Reads a scheduled function into a frozen Plan: tiles, placement, and bytes for each memory level."""
