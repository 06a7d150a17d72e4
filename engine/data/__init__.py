"""Turns the user's data files into tokenized prompts and supervised examples."""
