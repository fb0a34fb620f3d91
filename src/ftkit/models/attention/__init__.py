"""Attention backends, all fed from one description of who attends to whom."""
