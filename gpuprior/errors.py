"""The faults that gpuprior explains, and the limits on its input."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

MOST_COLUMNS = 10_000  # one row must fit a GPU's 48 KB of shared memory
MOST_CLASSES = 1_000
MOST_VARIANTS = 1_000
MOST_GRID_CELLS = 1_000
MOST_SEGMENTS = 300
MOST_LIMITS = 8
MOST_REASONS = 100
MOST_MODEL_BYTES = 4 << 30


class _Explained(Exception):
    """Its message may quote a URL, or a library that does."""

    def __init__(self, message: object = "") -> None:
        super().__init__(without_secrets(str(message)))


class InputError(_Explained, ValueError):
    """A fault in the data, the settings or the files that the user gave."""


class CheckError(InputError):
    """The input was well formed, but it or what was made from it failed a check."""


class ResourceError(_Explained, RuntimeError):
    """The machines failed a sound job: a silent worker, a lost scheduler, too little memory."""


def without_secrets(text: str, *, is_url: bool = False) -> str:
    """Text whose URLs have lost their user, password and query, where signatures and tokens go.

    >>> without_secrets("Cannot read https://me:pass@host:80/a@b.csv?sig=x%3D: 403.")
    'Cannot read https://host:80/a@b.csv: 403.'
    >>> without_secrets("abfss://container@account/my files/part-?.csv", is_url=True)
    'abfss://container@account/my files/part-?.csv'
    """
    end = r"\n" if is_url else r"\s"
    # A key may hold a slash. Azure's "user" is a container.
    user = rf"(?<=://)[^/:{end}]*:(?!\d+/|/|:\w+://)[^?{end}]*?@(?![^/{end}]*@)"
    token = rf"\b((?!abfs|wasb|az:)\w+://)[^/{end}]*@"
    rest = ".*" if is_url else r"""\S*?(?=[.,:;'")]*(\s|$))"""
    query = rf"(\bhttps?://[^?{end}]*|://[^?{end}]*(?=\?[\w.-]+=))\?{rest}"
    return re.sub(query, r"\1", re.sub(token, r"\1", re.sub(user, "", text)))


def quoted(names: Iterable[object], most: int = 8) -> str:
    """List names for a message.

    >>> quoted("abc", most=2)
    '"a", "b" and 1 more'
    """
    listed = [f'"{without_secrets(str(name))[:60]}"' for name in names]
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def nearest(name: object, known: Iterable[object]) -> str:
    """A sentence that suggests what a misspelt name should be, or else lists the choices."""
    choices = [str(choice) for choice in known]
    close = get_close_matches(str(name), choices, n=1)
    return f'Did you mean "{close[0]}"?' if close else f"The choices are {quoted(choices, 20)}."


def printable(text: object) -> str:
    r"""Users' text with its control characters spelt out, so that they cannot drive a terminal.

    >>> printable("a\x1b[31m")
    'a\\x1b[31m'
    """
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], str(text))
