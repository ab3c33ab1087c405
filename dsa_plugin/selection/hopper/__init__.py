"""Selection's own kernel for SM90. Logits and top-k have theirs."""
