"""Runs a module, like `python -m`, on the stand-in for a card. The first argument names the profile."""

import os
import runpy
import sys

from support.limited import Card

_, profile, *sys.argv = sys.argv
os.environ["OSC_RDMA_OFI_PROVIDER"] = Card(profile).profile.provider.decode()
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
