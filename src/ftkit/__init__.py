"""LoRA fine-tuning that gives the same result on every layout, or says why it cannot."""
