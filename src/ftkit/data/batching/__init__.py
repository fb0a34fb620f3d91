"""Batching: each step's examples, their split over ranks and micro-batches, and sequence packing."""
