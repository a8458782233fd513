"""Process groups, logging and meters."""
