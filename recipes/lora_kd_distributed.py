"""Knowledge distillation with LoRA, from a frozen teacher that is sharded like the student."""

import ftkit

recipe = ftkit.Recipe(section=("kd", ftkit.KdConfig), data="supervised", objective=ftkit.DistillationLoss)
