"""A file for each command other than train, and for preparing example data."""
