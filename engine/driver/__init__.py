"""The driver: one process for each attempt, which runs the training loop."""
