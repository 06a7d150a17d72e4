"""What clients and the daemon send to each other: requests, responses and keys."""
