"""`GlobalArray`: NumPy's indexing on blocks that are spread over ranks."""
