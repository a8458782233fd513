"""Reading config files and flags into typed settings, and the rules between keys. The keys are in config.py."""
