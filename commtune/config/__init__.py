"""Sweep files and the knob catalog, validated."""
