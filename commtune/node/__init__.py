"""What a node is, and how a process runs on it."""
