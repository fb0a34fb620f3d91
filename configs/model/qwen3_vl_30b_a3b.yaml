# @package _global_
model:
  path: Qwen/Qwen3-VL-30B-A3B-Instruct
