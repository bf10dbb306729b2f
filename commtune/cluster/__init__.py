"""One worker per node, in this process or under Ray."""
