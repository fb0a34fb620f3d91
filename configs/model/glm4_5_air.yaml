# @package _global_
model:
  path: zai-org/GLM-4.5-Air
