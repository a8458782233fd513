"""vitkiln, installed. The wheel also holds `vitkiln.config`, `vitkiln.data` and `vitkiln.models`."""

from pathlib import Path

# In a checkout they lie beside this folder, which hides the installed one.
if not Path(__path__[0], "main.py").exists():
    __path__.append(str(Path(__path__[0]).parent))
