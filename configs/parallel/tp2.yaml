# @package _global_
# Pairs of ranks split each layer; FSDP shards over the pairs.
parallel:
  tp: 2
