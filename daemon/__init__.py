"""The daemon: it queues runs, watches their drivers and records what they journal."""
