"""Schedules runs on nodes, and supervises their attempts."""
