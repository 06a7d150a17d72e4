"""Copies a run's metrics to TensorBoard or Weights & Biases, in a separate process."""
