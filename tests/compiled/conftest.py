"""Tests of compiled callers, which all ranks run together. They stand apart because each run must compile them."""

import os

os.environ["NUMBA_NUM_THREADS"] = "8"
os.environ["OMP_WAIT_POLICY"] = "passive"  # there are more threads than cores
