"""Upgrades what earlier releases stored, as it is opened: in memory or in the cache."""
