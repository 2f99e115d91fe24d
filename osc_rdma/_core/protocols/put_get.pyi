# Everything here is declared in put_get.pxd, for compiled callers.
