"""Whether people are using the GPU."""
