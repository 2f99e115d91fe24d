# Everything here is declared in stream.pxd, for compiled callers.
