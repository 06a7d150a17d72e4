"""Converts the arguments of ms-swift's training commands to a recipe."""
