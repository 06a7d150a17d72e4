"""rlctl post-trains language models. This folder holds what the daemon, the engine and the UI share."""

__version__ = "0.1.0.dev0"
