"""A sparse operand's pattern, and the formats that a plan can store it in."""
