"""What every layer needs: errors, atomics, and the one routine that waits."""
