"""Episodes that the user's agent plays through an OpenAI-compatible endpoint."""
