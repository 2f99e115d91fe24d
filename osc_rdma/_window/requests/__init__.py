"""The requests of `Rput` and its kin."""
