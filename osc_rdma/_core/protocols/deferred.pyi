# Everything here is declared in deferred.pxd, for compiled callers.
