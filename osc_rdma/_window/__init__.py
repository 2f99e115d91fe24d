"""The MPI interface: creation, argument forms, epochs, requests, hints and errors."""
