# @package _global_
model:
  path: nvidia/NVIDIA-Nemotron-Nano-9B-v2
