"""The parts that Hopper's kernels are put together from."""
