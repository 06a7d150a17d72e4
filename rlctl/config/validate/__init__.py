"""The checks that span several tables of a recipe."""
