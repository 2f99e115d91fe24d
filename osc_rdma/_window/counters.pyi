# Everything here is declared in counters.pxd, for compiled callers.
