# Everything here is declared in pieces.pxd, for compiled callers.
