"""Images in rows: finding, reading and checking them, and their way through the model's processor."""
