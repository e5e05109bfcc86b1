"""A file for each algorithm."""
