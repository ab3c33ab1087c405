"""What tests and benchmarks need to run a real SGLang server."""
