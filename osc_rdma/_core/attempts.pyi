# Everything here is declared in attempts.pxd, for compiled callers.
