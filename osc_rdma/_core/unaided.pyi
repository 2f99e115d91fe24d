# Everything here is declared in unaided.pxd, for compiled callers.
