"""Chat templates and tool-call formats: between messages and token ids."""
