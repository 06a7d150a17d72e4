"""The OpenAI-compatible endpoint: HTTP and the wire formats. It knows nothing of tokens or training."""
