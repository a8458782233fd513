"""What the tests share: synthetic data, tiny configs, real processes, and stand-ins for a bucket and a GPU."""
