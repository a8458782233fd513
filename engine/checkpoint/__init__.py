"""Checkpoint files, and the config and preprocessing that weights record."""
