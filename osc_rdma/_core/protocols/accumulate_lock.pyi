# Everything here is declared in accumulate_lock.pxd, for compiled callers.
