"""Data sets as the loader sees them: images on disk, users' own sets and streams."""
