"""MPI datatypes flattened to strided blocks, and the kernels that copy and reduce them."""
