"""The native sampler: scheduler, paged KV cache and CUDA graphs."""
