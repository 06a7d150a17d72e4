"""The daemon's access to run folders and log files."""
