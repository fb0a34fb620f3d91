# @package _global_
# Supervised fine-tuning with LoRA. Its settings are the defaults.
recipe: lora_distributed
