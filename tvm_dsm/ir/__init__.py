"""What a function computes: its expressions, loops, operands and stages."""
