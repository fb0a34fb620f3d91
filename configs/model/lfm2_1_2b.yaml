# @package _global_
model:
  path: LiquidAI/LFM2-1.2B
