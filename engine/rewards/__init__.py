"""Computes a recipe's rewards: in reward processes, in threads, in the sandbox and with reward models."""
