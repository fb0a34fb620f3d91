# @package _global_
model:
  path: mistralai/Mixtral-8x7B-Instruct-v0.1
