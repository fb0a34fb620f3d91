"""Quantised base weights: their formats, how checkpoints store them, and how a rank holds and loads its part."""
