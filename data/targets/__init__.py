"""Targets: a file for each kind of label. Code elsewhere asks the target, and never which kind it is."""
