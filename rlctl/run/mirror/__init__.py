"""A run's copy in a remote store, from which the run continues on a machine that has lost everything."""
