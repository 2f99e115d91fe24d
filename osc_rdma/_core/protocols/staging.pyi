# Everything here is declared in staging.pxd, for compiled callers.
