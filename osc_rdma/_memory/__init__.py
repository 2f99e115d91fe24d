"""Memory that peers can map, and the structures that live in it."""
