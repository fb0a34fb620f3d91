# @package _global_
model:
  path: microsoft/Phi-3-mini-4k-instruct
