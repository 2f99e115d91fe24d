# Everything here is declared in pscw.pxd, for compiled callers.
