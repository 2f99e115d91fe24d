# Everything here is declared in observers.pxd, for compiled callers.
