"""Dense functions: their partitions and plans, and what those cost."""
