"""vLLM, SGLang and AITER: recipes, message sizes, and which backend takes an all-reduce."""
