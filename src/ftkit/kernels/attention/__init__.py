"""Attention backends for packed micro-batches. Each builds its own metadata from the same `AttentionInputs`."""
