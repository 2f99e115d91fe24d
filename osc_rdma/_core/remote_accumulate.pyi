# Everything here is declared in fragments.pxd, for compiled callers.
