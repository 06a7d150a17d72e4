"""The reward types, with a file for each: its recipe keys, and how it scores a completion."""
