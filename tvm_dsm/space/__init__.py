"""What the search and the cost model know of an operator family: its choices."""
