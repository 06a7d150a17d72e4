"""vLLM and SGLang, as server processes that sample and teach."""
