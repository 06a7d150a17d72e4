"""From the user's files to prompts as token ids."""
