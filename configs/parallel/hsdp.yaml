# @package _global_
# Shard inside each node and replicate across nodes. The sizes come from torchrun.
parallel:
  dp_replicate: ${oc.decode:${oc.env:GROUP_WORLD_SIZE,1}}
