"""What to launch next, and what counts as a win."""
