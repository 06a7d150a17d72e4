"""The native sampler, and the driver's handle on it."""
