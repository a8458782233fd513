"""Stored teacher outputs. docs/reference/file_formats.md has the format."""
