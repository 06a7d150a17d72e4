"""Plug-ins: the user's own advantage, loss or step, from the file that `[plugin]` names."""
