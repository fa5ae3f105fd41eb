"""The loops over a format that a CPU and a GPU share."""
