# @package _global_
model:
  path: Qwen/Qwen3-30B-A3B
