"""Typed configuration and its composition. Nothing here imports torch, so help and errors are instant."""
