# @package _global_
model:
  path: answerdotai/ModernBERT-base
