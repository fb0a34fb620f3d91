# @package _global_
# Distillation from the model that kd.teacher names.
recipe: lora_kd_distributed
