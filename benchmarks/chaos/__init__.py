"""SIGKILL at random moments, and whether each run ends as an unbroken run does."""
