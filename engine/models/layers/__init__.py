"""The native decoder layer, and the forward pass of each of its parts."""
