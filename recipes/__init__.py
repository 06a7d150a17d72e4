"""The recipes that ship with rlctl."""
