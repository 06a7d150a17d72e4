"""Scheduling runs on nodes, and supervising their attempts."""
