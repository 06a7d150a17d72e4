"""The inference engines: the native sampler, the transformers fallback, vLLM and SGLang."""
