"""The default that the launcher changes, before MPI is imported."""

requests = "finished"
