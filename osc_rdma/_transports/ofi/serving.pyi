# Everything here is declared in serving.pxd, for compiled callers.
