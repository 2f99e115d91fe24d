"""Fences, locks, post and start, and notifications, all by counters in the control blocks."""
