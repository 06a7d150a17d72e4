"""The types and helpers that every layer of the engine shares."""
