"""Stand-in programs and system files, from a model or a recording."""
