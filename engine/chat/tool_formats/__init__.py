"""The tool-call formats, with a file for each."""
