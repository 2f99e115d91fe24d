# Everything here is declared in tree.pxd, for compiled callers.
