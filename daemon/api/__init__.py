"""The daemon's server, its access control, and the handlers of requests."""
