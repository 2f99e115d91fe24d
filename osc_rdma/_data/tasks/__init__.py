"""Work for whichever rank is free: `tasks` and `TaskPool`."""
