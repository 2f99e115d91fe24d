"""Memory on a CUDA device: recognising it, and copying to and from it within this process."""
