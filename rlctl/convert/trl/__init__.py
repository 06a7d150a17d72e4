"""Converts the flags and the YAML file of TRL's commands. The defaults are those of TRL 1.20."""
