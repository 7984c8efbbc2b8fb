"""What generates: the builtin engine, vLLM in this process, or vLLM servers."""
