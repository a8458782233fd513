"""Linear probes: a frozen backbone's features, their cache, and a head that is fitted to them."""
