"""A `Target` for each kind of label, and the parser that they share. Code elsewhere never asks which kind it has."""
