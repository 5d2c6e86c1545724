"""The engine that drives a vLLM or SGLang server through `/v1/completions`. It needs no torch."""
