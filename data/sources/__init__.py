"""Where encoded images come from: a file for each layout, and the index that they all fill."""
