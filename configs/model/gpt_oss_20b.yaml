# @package _global_
model:
  path: openai/gpt-oss-20b
