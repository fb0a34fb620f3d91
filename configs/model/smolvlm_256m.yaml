# @package _global_
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
