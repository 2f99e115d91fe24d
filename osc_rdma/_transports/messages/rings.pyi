# Everything here is declared in rings.pxd, for compiled callers.
