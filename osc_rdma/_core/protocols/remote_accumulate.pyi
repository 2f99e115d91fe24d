# Everything here is declared in remote_accumulate.pxd, for compiled callers.
