"""Sends SIGKILL at random moments, and checks that each run ends as an uninterrupted run does."""
