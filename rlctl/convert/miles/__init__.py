"""Converts Miles's arguments to a recipe."""
