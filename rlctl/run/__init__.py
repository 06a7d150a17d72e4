"""What a run is on disk: its folder, plan, journal, checkpoints, edits and copy of the code."""
