"""`--check`: the search for accesses that conflict."""
