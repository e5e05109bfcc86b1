"""Recipes, parts, the run folder and the stage runner. Nothing here knows a domain."""
