"""A reward model with LoRA: a head with one output, trained on preference pairs with the Bradley-Terry loss."""

import ftkit

recipe = ftkit.Recipe(section=("reward", ftkit.RewardConfig), data="preference", objective=ftkit.RewardLoss)
