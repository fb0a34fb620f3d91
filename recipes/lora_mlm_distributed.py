"""Masked language modelling with LoRA, for encoders such as ModernBERT, BERT and RoBERTa."""

import ftkit

recipe = ftkit.Recipe(section=("mlm", ftkit.MlmConfig), data="masked", objective=ftkit.MaskedTokenLoss)
