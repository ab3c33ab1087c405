"""The paged logits kernel for SM90."""
