# @package _global_
model:
  path: google/gemma-2-9b-it
