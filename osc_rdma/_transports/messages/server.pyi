# Everything here is declared in server.pxd, for compiled callers.
