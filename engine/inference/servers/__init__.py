"""vLLM and SGLang, as server processes that generate or serve as teachers."""
