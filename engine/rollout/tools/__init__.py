"""The user's tools and environments, and the processes that they run in."""
