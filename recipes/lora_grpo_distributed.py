"""GRPO with LoRA: the model answers each prompt several times, and learns from the rewards of its own answers."""

import ftkit

recipe = ftkit.Recipe(section=("grpo", ftkit.GrpoConfig), data="prompts", objective=ftkit.PolicyGradientLoss)
