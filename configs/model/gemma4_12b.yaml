# @package _global_
model:
  path: google/gemma-4-12B-it
