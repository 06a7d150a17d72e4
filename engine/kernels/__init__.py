"""The native kernels. They are batch-invariant: a token's result does not depend on the rest of its batch."""
