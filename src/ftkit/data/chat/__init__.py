"""Chats: normalising their messages, applying the chat template, and finding the assistant's turns in its output."""
