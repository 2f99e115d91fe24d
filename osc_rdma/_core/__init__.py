"""Exposed memory and the protocols over it, each written once for all transports. It knows no epochs."""
