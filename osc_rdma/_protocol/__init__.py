"""How an operation becomes primitives. Each protocol is written once, for all transports."""
