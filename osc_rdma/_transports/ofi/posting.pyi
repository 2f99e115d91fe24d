# Everything here is declared in posting.pxd, for compiled callers.
