"""The training loop, evaluation, tasks, the optimiser and checkpoints."""
