# @package _global_
model:
  path: Qwen/Qwen3-VL-4B-Instruct
