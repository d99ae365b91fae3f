"""Paths and URLs, through fsspec."""

import os
import posixpath
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from gpuprior.errors import InputError

PENDING = "_pending-"  # readers of a folder skip names that start with an underscore


@dataclass(frozen=True)
class Location:
    """A file or folder. Local paths are absolute, so that workers find the same one."""

    url: str

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> "Location":
        text = os.fspath(path).removeprefix("file://")
        return cls(text.rstrip("/") if "://" in text else os.path.abspath(os.path.expanduser(text)))

    def __getstate__(self) -> dict[str, str]:
        return {"url": self.url}

    def __str__(self) -> str:
        return self.url.removeprefix(os.getcwd() + os.sep)

    @property
    def local(self) -> bool:
        return "://" not in self.url

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        if self.local:
            return LocalFileSystem(), self.url
        try:
            return fsspec.url_to_fs(self.url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise InputError(f"Cannot open {self}: {error}") from None

    @property
    def fs(self) -> Any:
        return self._opened[0]

    @property
    def path(self) -> str:
        return self._opened[1]

    @property
    def name(self) -> str:
        return posixpath.basename(self.url)

    @property
    def parent(self) -> "Location":
        return Location(posixpath.dirname(self.url))

    def __truediv__(self, name: str) -> "Location":
        return Location(posixpath.join(self.url, name))

    def holds(self, other: "Location") -> bool:
        """Whether `other` is this place or lies inside it, links resolved."""
        outer, inner = (os.path.realpath(place.url) if place.local else place.url for place in (self, other))
        return inner == outer or inner.startswith(outer.rstrip("/") + "/")

    def exists(self) -> bool:
        with self.reporting("reach"):
            return self.fs.exists(self.path)

    def read(self) -> bytes:
        with self.reporting("read"):
            return self.fs.cat_file(self.path)

    def write(self, content: bytes) -> None:
        with self.replacing() as file:
            file.write(content)

    def remove(self) -> None:
        with self.reporting("remove"), suppress(FileNotFoundError):
            self.fs.rm_file(self.path)

    @contextmanager
    def reporting(self, action: str) -> Iterator[None]:
        """Turn the system's refusal into a message that names this place."""
        try:
            yield
        except OSError as error:
            reason = "No such file" if isinstance(error, FileNotFoundError) else error.strerror or error
            raise InputError(f"Cannot {action} {self}: {reason}.") from None
        except Exception as error:
            if type(error).__module__ != "botocore.exceptions":  # no keys, or no server
                raise
            raise InputError(f"Cannot {action} {self}: {error}.") from None

    @contextmanager
    def replacing(self) -> Iterator[IO[bytes]]:
        """A file that takes this name only once it is whole."""
        pending = self.parent / f"{PENDING}{uuid.uuid4().hex}"
        with self.reporting("write"):
            try:
                if self.local:
                    os.makedirs(self.parent.path, exist_ok=True)
                with self.fs.open(pending.path, "wb") as file:
                    yield file
                    if self.local:
                        file.flush()
                        os.fsync(file.fileno())
                (os.replace if self.local else self.fs.mv)(pending.path, self.path)
            finally:
                with suppress(InputError):
                    pending.remove()


def protect(output: Location, inputs: Iterable[Location]) -> None:
    """Refuse an output that would replace an input, or a folder that holds one."""
    for place in inputs:
        if output.holds(place):
            raise InputError(
                f"Writing {output} would overwrite {place}, which this run reads. Choose another path."
            )
