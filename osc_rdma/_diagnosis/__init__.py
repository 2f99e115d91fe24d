"""Tells users what is wrong with their program: hang reports, `--check` and `--profile`."""
