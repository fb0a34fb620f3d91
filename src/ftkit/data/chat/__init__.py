"""Chats: their many spellings, their rendering by a template, and where the assistant's turns lie in it."""
