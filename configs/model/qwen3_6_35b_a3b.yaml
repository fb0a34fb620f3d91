# @package _global_
model:
  path: Qwen/Qwen3.6-35B-A3B
