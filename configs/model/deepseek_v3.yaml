# @package _global_
model:
  path: deepseek-ai/DeepSeek-V3
