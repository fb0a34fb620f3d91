# @package _global_
model:
  path: google/gemma-3-4b-it
