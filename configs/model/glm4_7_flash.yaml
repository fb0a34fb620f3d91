# @package _global_
model:
  path: zai-org/GLM-4.7-Flash
