"""Resolves what a recipe names to data files: paths, globs, built-in sets and the hub."""
