"""Prints `--info` on pretended hosts. The argument is a dictionary, with these keys that all may be left out.

`profile` and `changes` describe every rank's card, and `on_last` further changes that of the last rank.
The ranks in `without` have none. `root` stands for /, as far as sysfs goes.
"""

import ast
import os
import runpy
import sys
from pathlib import Path

from support import network
from support.limited import Card
from support.ofi import port
from support.windows import WORLD

from osc_rdma._system import rdma_devices
from osc_rdma._transports import ofi

card = None
options = ast.literal_eval(sys.argv[1])
network.pretend_hosts(WORLD.size // 2)
rdma_devices._ROOT = Path(options.get("root", os.devnull))
ofi._TRIAL_SECONDS = options.get("trial_seconds", ofi._TRIAL_SECONDS)
if "profile" in options and WORLD.rank not in options.get("without", ()):
    on_this = options.get("on_last", {}) if WORLD.rank == WORLD.size - 1 else {}
    card = Card(options["profile"], **options.get("changes", {}) | on_this)
ofi.choice.LIBRARY = options.get("library", ofi.choice.LIBRARY)
sys.argv[1:] = ["--info"]
runpy.run_module("osc_rdma", run_name="__main__")
if card and not port():
    assert card.state.domains == card.state.registered_bytes == 0, "a failed set-up has kept what it took"
