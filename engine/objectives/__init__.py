"""The engine's side of each target in data/labels/: its tasks, its losses, and how a model's outputs are read."""
