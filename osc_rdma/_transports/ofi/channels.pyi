# Everything here is declared in channels.pxd, for compiled callers.
