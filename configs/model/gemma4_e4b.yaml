# @package _global_
model:
  path: google/gemma-4-E4B-it
