# @package _global_
model:
  path: Qwen/Qwen3.5-122B-A10B
