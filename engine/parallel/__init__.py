"""Parallelism over several ranks, applied to a plain model from outside."""
