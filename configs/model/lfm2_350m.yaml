# @package _global_
model:
  path: LiquidAI/LFM2-350M
