# Everything here is declared in huge_pages.pxd, for compiled callers.
