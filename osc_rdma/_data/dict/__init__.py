"""`GlobalDict`: a hash table for each rank, and calls to them."""
