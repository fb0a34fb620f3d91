# @package _global_
model:
  path: Qwen/Qwen3.5-9B
