# @package _global_
# Model-written messages to a shop, each model-labelled with its topic.
dataset:
  path: builtin:sample_labels
