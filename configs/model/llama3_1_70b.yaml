# @package _global_
model:
  path: meta-llama/Llama-3.1-70B-Instruct
