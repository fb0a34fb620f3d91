"""Weights with an adapter merged in, computed one tensor at a time."""
