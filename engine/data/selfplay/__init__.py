"""Self-play's prompts, and generated examples of its format."""
