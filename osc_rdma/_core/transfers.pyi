# Everything here is declared in transfers.pxd, for compiled callers.
