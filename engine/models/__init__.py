"""Finds, loads and sizes transformers models, and runs their forward pass."""

import logging

# On a CPU with AVX-512 BF16, importing bitsandbytes warns that it lacks a hub kernel, which rlctl turns off.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
