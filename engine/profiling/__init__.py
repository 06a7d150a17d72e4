"""Step timers, phases and traces."""
