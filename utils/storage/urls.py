"""URLs as a config holds them: in one spelling, and without credentials."""

import re
from pathlib import PurePosixPath
from typing import NamedTuple

from vitkiln.utils.errors import DataError

# A checkpoint may be someone else's file, so a URL from one gets this mark, and is never opened.
UNFOLLOWED = "unfollowed+"

# One slash is enough, because `Path` makes one of two.
_URL = re.compile(rf"({re.escape(UNFOLLOWED)})?(s3|gs|az|hf|https?):/+(.*)", re.IGNORECASE | re.DOTALL)


class Secrets(NamedTuple):
    user: str = ""  # As in user:password@host.
    query: str = ""  # Such as a signature.


_secrets: dict[str, Secrets] = {}


def is_url(location: object) -> bool:
    return bool(_URL.fullmatch(str(location)))


def is_bucket(url: str) -> bool:
    """Other URLs can only be read."""
    return url.startswith(("s3:", "gs:", "az:"))


def without_secrets(location: str) -> str:
    """A path stays as it is. What is taken out of a URL stays in this process, for `secrets_of`."""
    if not (match := _URL.fullmatch(location)):
        return location
    mark, scheme, rest, secrets = match[1] or "", match[2].lower(), match[3], Secrets()
    if scheme.startswith("http"):
        rest, _, query = rest.partition("#")[0].partition("?")
        user = re.match(r"(?:([^/]*)@)?", rest)
        assert user is not None
        rest, secrets = rest[user.end() :], Secrets(user[1] or "", query)
    elif scheme != "hf" and re.match(r"[^/]*:.*@|.*\?.*=", rest):
        raise DataError(f"An {scheme}:// URL takes no credentials or options. Give them in the environment.")
    url = f"{mark}{scheme}://{PurePosixPath(rest) if rest else ''}"
    if any(secrets):
        _secrets[url] = secrets
    return url


def secrets_of(url: str) -> Secrets:
    return _secrets.get(url, Secrets())


def unfollowed(location: str) -> str:
    return f"{UNFOLLOWED}{location}" if is_url(location) and not location.startswith(UNFOLLOWED) else location


def scrubbed(message: str) -> str:
    """A client's error may quote a signed URL, or a reply that repeats the key. Of a reply, only its code is kept."""
    first_line = re.sub(r"<\?xml.*|<Error>.*", "", message.strip().partition("\n")[0])
    first_line = re.sub(r" in [\d.]+\w+(, after \d+ retries.*?)? +- ", ": ", first_line)
    text = re.sub(r"\?[^\s\"')]+|(?<=://)[^/\s]*@", "", first_line)[:500].strip(" :")
    return f"{text} ({code[1]})" if (code := re.search(r"<Code>(\w+)</Code>", message)) else text
