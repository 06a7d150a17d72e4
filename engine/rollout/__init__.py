"""The driver's side of generation: routing requests, weight sync, episodes and tools."""
