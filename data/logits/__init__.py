"""Stored teacher outputs. docs/distillation.md has the format."""
