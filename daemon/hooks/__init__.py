"""Sends what runs do to the outside: notifications and trackers."""
