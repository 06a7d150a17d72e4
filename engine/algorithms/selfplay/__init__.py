"""Self-play, after Absolute Zero."""
