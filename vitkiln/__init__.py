"""vitkiln, installed. The wheel also holds `vitkiln.config`, `vitkiln.data` and `vitkiln.models`."""
