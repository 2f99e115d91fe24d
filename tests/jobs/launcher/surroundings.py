"""Prints what a program can see of the way that it was started."""

import sys

import __main__

spec = __spec__ and __spec__.name
print(
    "surroundings:", sys.argv, __name__, spec, globals().get("__file__"), repr(sys.path[0]), vars(__main__) is globals()
)
