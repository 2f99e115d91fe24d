"""MPI datatypes decoded to trees of strided blocks, and the kernels that copy and reduce them."""
