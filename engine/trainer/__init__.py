"""One rank of the trainer: micro-batches, master weights and the optimizer."""
