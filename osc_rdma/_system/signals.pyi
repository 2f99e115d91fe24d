# Everything here is declared in signals.pxd, for compiled callers.
