"""`Store`: a read-only data set that is spread over ranks."""
