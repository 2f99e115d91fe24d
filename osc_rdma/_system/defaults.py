"""The defaults that the launcher changes, before MPI is imported."""

profile: str | None = None  # the path of the trace, or "" for none. None: the program is not profiled
spawn = ""  # the name of the roll of this process and its parents, if they have given it one
