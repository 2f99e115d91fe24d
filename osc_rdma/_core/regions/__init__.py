"""The regions of dynamic windows: this rank's own, and what it knows of its targets'."""
