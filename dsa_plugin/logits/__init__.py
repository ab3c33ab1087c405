"""Indexer logits: `k_scale[s] * sum_h w[t, h] * relu(q[t, h] . k[s])` for each cached token `s`."""
