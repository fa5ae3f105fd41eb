"""Two sparse products whose hidden layer stays on chip, as in a feed-forward block with pruned weights."""
