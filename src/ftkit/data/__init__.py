"""Rows to micro-batches: read, normalise, tokenise, order, pack."""
