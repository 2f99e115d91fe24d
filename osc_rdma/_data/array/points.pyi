# Everything here is declared in points.pxd, for compiled callers.
