# @package _global_
model:
  path: Qwen/Qwen2.5-7B-Instruct
