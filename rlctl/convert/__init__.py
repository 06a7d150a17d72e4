"""Converts another trainer's command line to a recipe."""
