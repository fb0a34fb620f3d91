"""Supervised fine-tuning with LoRA, on one rank or many.

To write a recipe of your own, copy this file, change the objective, and run it with `recipe=PATH.py`.
"""

import ftkit

recipe = ftkit.Recipe(data="supervised", objective=ftkit.NextTokenLoss)
