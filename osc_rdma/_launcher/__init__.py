"""Runs unchanged programs: replaces mpi4py's names, in spawned processes too, and answers `--info`."""
