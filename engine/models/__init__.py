"""Finds, loads and sizes transformers models, and runs their forward pass."""
