"""Transports that users write in Python."""
