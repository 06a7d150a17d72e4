"""Reads rows from files, with a module for each format."""
