"""The user's own advantage, loss or step, from the file in `[plugin]`."""
