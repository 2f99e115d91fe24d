"""Each rank reports whom, besides the first rank of its host and itself, its Lock_all has reached."""

import numpy as np
from support.reporting import finish, report
from support.windows import WORLD

from osc_rdma import Win

win = Win.Create(np.zeros(1), comm=WORLD)
win.Lock_all()
win.Unlock_all()
own = {WORLD.rank, win._core.domain.team.neighbours[0]}
report("reached:", f"{WORLD.rank} to {sorted({peer.rank for peer in win._core.domain.touched} - own)}")
win.Free()
finish()
