"""Row formats: detecting one from the column names, and normalising a row to a chat, a text or token ids."""
