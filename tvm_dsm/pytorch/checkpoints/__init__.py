"""Quantised Hugging Face checkpoints, as plain PyTorch that decodes their weights where it uses them."""
