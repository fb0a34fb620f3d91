"""Direct preference optimisation with LoRA. The reference is the model as it is at step 0."""

import ftkit

recipe = ftkit.Recipe(section=("dpo", ftkit.DpoConfig), data="preference", objective=ftkit.PreferenceLoss)
