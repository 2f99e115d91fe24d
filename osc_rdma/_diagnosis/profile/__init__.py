"""`--profile`: calls, bytes and waiting time, by line and by peer."""
