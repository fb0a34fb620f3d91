"""Using a trained adapter: scoring it, answering with it, merging it into its base model."""
