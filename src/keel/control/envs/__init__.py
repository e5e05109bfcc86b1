"""Environments: making them, stepping them in batches, and their episode boundaries."""
