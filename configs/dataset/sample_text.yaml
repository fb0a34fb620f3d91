# @package _global_
# The model-written sample as plain text.
dataset:
  path: builtin:sample_text
