"""The faults that gpuprior explains, and the limits on its input."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

MOST_COLUMNS = 10_000  # one row must fit a GPU's 48 KB of shared memory
MOST_CLASSES = 1_000
MOST_VARIANTS = 1_000
MOST_GRID_CELLS = 1_000
MOST_SEGMENTS = 300
MOST_MODEL_BYTES = 4 << 30


class InputError(ValueError):
    """A fault in the data, the settings or the files that the user gave."""


class CheckError(InputError):
    """The input was well formed, but it or what was made from it failed a check."""


class ResourceError(RuntimeError):
    """The machines failed a sound job: a silent worker, a lost scheduler, too little memory."""


def quoted(names: Iterable[object], most: int = 8) -> str:
    """List names for a message.

    >>> quoted("abc", most=2)
    '"a", "b" and 1 more'
    """
    listed = [f'"{str(name)[:60]}"' for name in names]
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
