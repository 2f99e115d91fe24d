"""Memory on a CUDA device: recognising it, sharing it with neighbours, and the kernels and streams that work on it."""
