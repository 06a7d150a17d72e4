"""Trains an agent program that calls the model through the OpenAI-compatible endpoint."""
