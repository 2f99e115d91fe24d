"""The transports between ranks of one host."""
