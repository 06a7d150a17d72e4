"""The daemon, which queues runs, supervises their drivers and ingests their journals."""
