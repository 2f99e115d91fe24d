"""One copy for each host: `share` and `shared_zeros`."""
