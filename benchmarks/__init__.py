"""Measurements of speed, memory and accuracy. Tests never time anything."""
