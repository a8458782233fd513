"""The error that the engine and the commands raise for a user's mistake."""


class RunError(RuntimeError):
    """A run cannot start or go on. The message names the cause and the way out."""


def explain(error: RuntimeError) -> str | None:
    """The cause of a failure that torch reports in its own terms, if it is one of the machine's and not a bug."""
    text = str(error).strip().splitlines()[0] if str(error).strip() else ""
    if text.startswith("DataLoader worker"):
        cause = "too little shared memory (/dev/shm)" if "Bus error" in text else "running out of memory"
        return f"A loader process died, most often from {cause}. Lower DATA.NUM_WORKERS or --batch-size. {text}"
    if any(sign in text for sign in ("closed by peer", "reset by peer", "Broken pipe")):
        return f"Another rank has died; its own message tells why. {text}"
    return None
