# @package _global_
# Supervised fine-tuning with LoRA on a base held in four bits. The code is that of the recipe in the defaults list.
defaults:
  - lora_distributed
  - _self_

recipe: qlora_distributed
model:
  quantization: nf4
