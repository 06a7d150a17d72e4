"""The tables of a recipe, with a file for each table."""
