"""Property tests of single parts, on one rank: `mpiexec -n 1 python -m pytest --with-mpi tests/unit`."""

from hypothesis import HealthCheck, settings

settings.register_profile("untimed", deadline=None, suppress_health_check=[HealthCheck.too_slow], print_blob=True)
settings.load_profile("untimed")
