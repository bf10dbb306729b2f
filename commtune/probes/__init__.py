"""Stand-alone torch scripts that run in the serving image's own Python."""
