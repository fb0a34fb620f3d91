"""Base weights in, training state in and out, adapters out."""
