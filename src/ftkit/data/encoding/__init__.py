"""Tokenisation: from normalised rows to examples with labels, on every core."""
