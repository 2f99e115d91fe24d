"""One copy for each host: `share`, `share_array` and `shared_zeros`."""
