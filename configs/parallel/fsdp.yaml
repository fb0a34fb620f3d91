# @package _global_
# Shard everything over all ranks. This is the default.
parallel:
  dp_shard: auto
