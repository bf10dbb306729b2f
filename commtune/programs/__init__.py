"""One module per launched program: build its command, read its output."""
