"""Transports move bytes. They know nothing of epochs, or of what MPI promises."""
