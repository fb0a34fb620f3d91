# @package _global_
# The model-written sample as preference pairs: an answer with its greeting and farewell beats one without.
dataset:
  path: builtin:sample_pairs
