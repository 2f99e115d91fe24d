"""The processes of a communicator: where they are, how they agree, and whether they live. It knows no transport."""
