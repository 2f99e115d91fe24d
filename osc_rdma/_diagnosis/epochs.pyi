# Everything here is declared in epochs.pxd, for compiled callers.
