"""The suites. To add one, write a module here with a docstring and `run(bench)`, and add its name to `NAMES`."""

from importlib import import_module

NAMES = (
    "demo",
    "transfers",
    "strided",
    "shapes",
    "rate",
    "requests",
    "epochs",
    "contention",
    "crowd",
    "busy",
    "paced",
    "regions",
    "creation",
    "arrays",
    "array_calls",
    "indexing",
    "grids",
    "sharing",
    "store",
    "datasets",
    "dicts",
    "notify",
    "compiled",
    "gpu",
    "gpu_tables",
    "checking",
    "examples",
    "scale",
    "counts",
)
ON_REQUEST = ("demo", "datasets", "gpu", "gpu_tables", "checking", "scale", "counts")

SUITES = {name: import_module(f"{__name__}.{name}") for name in NAMES}
