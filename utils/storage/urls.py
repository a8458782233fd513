"""URLs as a config holds them: in one spelling, and without credentials."""

import re
from pathlib import PurePosixPath

from vitkiln.utils.errors import DataError

# A checkpoint may be someone else's file, so a URL from one gets this mark, and is never opened.
UNFOLLOWED = "unfollowed+"

# One slash is enough, because `Path` makes one of two.
_URL = re.compile(rf"({re.escape(UNFOLLOWED)})?(s3|gs|az|hf|https?):/+(.*)", re.IGNORECASE | re.DOTALL)

_secrets: dict[str, tuple[str, str]] = {}


def is_url(location: object) -> bool:
    return bool(_URL.fullmatch(str(location)))


def is_bucket(url: str) -> bool:
    """Return whether the URL can be written to."""
    return url.startswith(("s3:", "gs:", "az:"))


def without_secrets(location: str) -> str:
    """Return a URL in its one spelling, and keep its credentials for `secrets_of`. A path stays as it is."""
    if not (match := _URL.fullmatch(location)):
        return location
    mark, scheme, rest = match[1] or "", match[2].lower(), match[3]
    user = query = ""
    if scheme.startswith("http"):
        rest, _, query = rest.partition("#")[0].partition("?")
        if login := re.match(r"([^/]*)@", rest):
            user, rest = login[1], rest[login.end() :]
    elif scheme != "hf" and re.match(r"[^/]*:.*@|.*\?.*=", rest):
        raise DataError(f"An {scheme}:// URL takes no credentials or options. Give them in the environment.")
    url = f"{mark}{scheme}://{PurePosixPath(rest) if rest else ''}"
    if user or query:
        _secrets[url] = user, query
    return url


def secrets_of(url: str) -> tuple[str, str]:
    """Return the `user:password` and the query that `without_secrets` took out of the URL. Either may be empty."""
    return _secrets.get(url, ("", ""))


def unfollowed(location: str) -> str:
    """Mark a URL as one that must not be opened. A path stays as it is."""
    return f"{UNFOLLOWED}{location}" if is_url(location) and not location.startswith(UNFOLLOWED) else location


def scrubbed(message: str) -> str:
    """Return a client's error without the credentials that a quoted URL or reply may hold. A reply's code is kept."""
    first_line = re.sub(r"<\?xml.*|<Error>.*", "", message.strip().partition("\n")[0])
    first_line = re.sub(r" in [\d.]+\w+(, after \d+ retries.*?)? +- ", ": ", first_line)
    text = re.sub(r"\?[^\s\"')]+|(?<=://)[^/\s]*@", "", first_line)[:500].strip(" :")
    return f"{text} ({code[1]})" if (code := re.search(r"<Code>(\w+)</Code>", message)) else text
