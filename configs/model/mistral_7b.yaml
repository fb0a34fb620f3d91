# @package _global_
model:
  path: mistralai/Mistral-7B-Instruct-v0.3
