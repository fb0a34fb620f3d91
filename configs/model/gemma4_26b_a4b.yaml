# @package _global_
model:
  path: google/gemma-4-26B-A4B-it
