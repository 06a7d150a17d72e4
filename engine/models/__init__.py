"""Finding, loading and sizing transformers models."""
