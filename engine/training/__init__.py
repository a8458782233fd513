"""Training: putting a run together, its loop, and its checkpoints."""
