"""Widgets that know nothing of the daemon."""
