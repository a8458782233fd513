"""Noticing that torchrun has died. SIGUSR1 and SIGKILL end only torchrun, and its ranks would go on as orphans."""

import os

_parent: int | None = None


def note_launcher() -> None:
    """Remember torchrun's pid. Call this before the slow imports: once torchrun has died, that cannot be learned."""
    global _parent
    _parent = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None


def launcher_is_gone() -> bool:
    return _parent not in (None, os.getppid())
