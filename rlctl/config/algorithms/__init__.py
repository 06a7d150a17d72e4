"""Each algorithm's declaration: its settings, the models that it needs, and its rules."""
