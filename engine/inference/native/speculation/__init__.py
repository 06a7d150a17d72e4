"""Speculative decoding. A draft is accepted only if it is the token that the sampler draws there anyway."""
