"""vLLM, SGLang and AITER: variables, routing and message sizes."""
