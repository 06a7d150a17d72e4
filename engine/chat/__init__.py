"""Chat templates and tool-call formats, which convert between messages and token ids."""
