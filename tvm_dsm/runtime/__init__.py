"""What a built kernel needs when it is called: its signature, its arrays, and the GPU driver."""
