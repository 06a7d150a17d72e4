"""Converts verl's arguments to a recipe."""
