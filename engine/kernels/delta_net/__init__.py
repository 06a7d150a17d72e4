"""A Gated DeltaNet layer between its two projections, in plain torch and in Triton."""
