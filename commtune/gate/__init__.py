"""Proving a bundle in real serving."""
