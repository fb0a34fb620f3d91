# @package _global_
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
