"""Operators that the layers compute with. They take plain tensors, and know nothing of modules or ranks."""
