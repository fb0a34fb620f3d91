"""Sequence classification with LoRA and a new head, on an encoder or a decoder: one label, several, or a number."""

import ftkit

recipe = ftkit.Recipe(
    section=("classifier", ftkit.ClassifierConfig), data="labelled", objective=ftkit.ClassificationLoss
)
