"""Files on a local disk or in a bucket. Other code uses `places.py` and `files.py`, and never asks which it is."""
