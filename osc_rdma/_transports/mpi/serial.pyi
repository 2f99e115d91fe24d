from mpi4py import MPI

SerialWin: type[MPI.Win]
