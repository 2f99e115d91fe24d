"""Reports the transports of a window over an ordinary array, or why there can be no such window."""

import numpy as np
from mpi4py import MPI
from support.reporting import report
from support.windows import expose

try:
    with expose("create", np.zeros(1)) as w:
        report("transports:", " ".join(w.transports))
except MPI.Exception as error:
    report("refused:", str(error).replace("\n", " "))
