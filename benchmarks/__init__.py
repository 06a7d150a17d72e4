"""Benchmarks. Each submits a run through the real daemon and Ray: `python -m benchmarks.NAME`."""
