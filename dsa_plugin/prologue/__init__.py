"""From a layer's projections to the three stages' inputs: RoPE, Hadamard, quantization and the cache writes."""
