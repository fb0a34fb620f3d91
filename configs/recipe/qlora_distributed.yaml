# @package _global_
# Supervised fine-tuning with LoRA on a base held in four bits.
recipe: qlora_distributed
model:
  quantization: nf4
