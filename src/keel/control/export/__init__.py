"""A policy as one file for deployment."""
