"""The client side of the daemon: connecting, checking and submitting a recipe, and the Python API."""
