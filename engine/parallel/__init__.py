"""Parallelism that is applied to a plain model from outside."""
