"""Scoring a trained adapter: its loss, its answers, and the scorers that judge them."""
