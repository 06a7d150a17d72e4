"""The UI's screens: the run list, one run, a comparison of runs, and the cluster."""
