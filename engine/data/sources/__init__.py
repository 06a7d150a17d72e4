"""Resolves what a recipe names to data files: paths, globs, built-in datasets and the hub."""
