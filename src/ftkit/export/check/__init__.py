"""The check of an export: it runs in the engine that will serve it, and is compared with the trained model."""
