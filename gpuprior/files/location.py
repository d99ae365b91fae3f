"""Paths and URLs, through fsspec."""

import fcntl
import os
import posixpath
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from traceback import walk_tb
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from gpuprior.errors import InputError, ResourceError, without_secrets

PENDING = "_pending-"  # readers of a folder skip names that start with an underscore
# What each store calls the thing that changes with a file, the surest first.
_VERSIONS = (
    *("ETag", "etag", "Content-MD5", "Digest", "md5", "generation"),
    *("mtime", "updated", "last_modified", "LastModified", "Last-Modified", "modify", "modificationTime"),
)
_MANGLED_URL = re.compile(
    r"(https?|s3a?|s?ftp|gs|abfss?):/|[^/]+:[^/]*@|.*\?(.*&)?(sig|[\w-]*Signature|token)="
)
_SIGNATURE = re.compile(r"(?i)(x-amz-.*|x-goog-.*|awsaccesskeyid|signature|sig|expires|password)=")


@dataclass(frozen=True, repr=False)
class Location:
    """A file or folder. Local paths are absolute, so that workers find the same one.

    `url` may hold a password or a signature. Only `str` and `public` are for showing or keeping.
    """

    url: str

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> Location:
        text = re.sub(r"^(file|local):(//(localhost(?=/))?|(?=/))", "", os.fspath(path))
        if "://" not in text and _MANGLED_URL.match(text) and not os.path.exists(text):
            raise InputError(
                'A path looks like a URL without its "://". It is not shown, in case it holds a secret.'
            )
        return cls(text.rstrip("/") if "://" in text else os.path.abspath(os.path.expanduser(text)))

    def __getstate__(self) -> dict[str, str]:
        return {"url": self.url}

    def __str__(self) -> str:
        return self.public.removeprefix(os.getcwd() + os.sep)

    def __repr__(self) -> str:
        return f"Location({self.public!r})"

    @property
    def public(self) -> str:
        return self.url if self.local else without_secrets(self.url, is_url=True)

    @property
    def identity(self) -> str:
        """The same under a new password or signature. The rest of a query may choose the file."""
        asked = self.url.removeprefix(self._before_query).removeprefix("?").split("&")
        return "&".join([self.public, *(own for own in asked if own and not _SIGNATURE.match(own))])

    @property
    def _before_query(self) -> str:
        return self.url.partition("?")[0] if self.on_the_web else self.url

    @property
    def on_the_web(self) -> bool:
        return self.url.startswith(("http://", "https://"))

    @property
    def local(self) -> bool:
        return "://" not in self.url

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        if self.local:
            return LocalFileSystem(), self.url
        try:
            return fsspec.url_to_fs(self.url, use_listings_cache=False)
        except Exception as error:  # some stores connect at once, and each has its own errors
            raise InputError(f"Cannot open {self}: {self.reason(error)}.") from None

    @property
    def fs(self) -> Any:
        return self._opened[0]

    @property
    def path(self) -> str:
        return self._opened[1]

    @property
    def name(self) -> str:
        return posixpath.basename(self._before_query)

    @property
    def parent(self) -> Location:
        return Location(posixpath.dirname(self._before_query))

    def __truediv__(self, name: str) -> Location:
        return Location(posixpath.join(self.url, name))

    def holds(self, other: Location) -> bool:
        """Whether `other` is this place or lies inside it, however each is spelt."""
        outer, inner = (
            Location.of(own.url.rpartition("::")[2]) if not own.local else own for own in (self, other)
        )
        if outer.local and inner.local:
            top, path = Path(outer.url).resolve(), Path(inner.url).resolve()
            if path.is_relative_to(top):
                return True
            # One folder may be mounted twice, or ignore letter case.
            return os.path.exists(top) and any(
                os.path.exists(own) and own.samefile(top) for own in (path, *path.parents)
            )
        if outer.local or inner.local or outer.fs.protocol != inner.fs.protocol:
            return False
        return Path("/", posixpath.normpath(inner.path)).is_relative_to(
            Path("/", posixpath.normpath(outer.path))
        )

    def stamp(self, info: dict[str, Any] | None = None) -> str:
        """Something that changes when the file does. `info` is its entry in a listing."""
        with self.reporting("read"):
            info = info or self.fs.info(self.path)
            if version := next(filter(None, map(info.get, _VERSIONS)), None):
                return f"{info['size']} " + str(version).strip('"')
            with self.fs.open(self.path, **({"block_size": 0} if self.on_the_web else {})) as file:
                digest = sha256()
                while block := file.read(1 << 20):
                    digest.update(block)
            return digest.hexdigest()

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

    def raised(self, error: BaseException) -> bool:
        """Whether the error came from this remote store's library, whatever its type."""
        if self.local or isinstance(error, InputError | ResourceError | MemoryError):
            return False
        homes = ("fsspec.asyn", "fsspec.implementations", type(self.fs).__module__)
        frames = walk_tb(error.__traceback__)
        return any(frame.f_globals.get("__name__", "").startswith(homes) for frame, _ in frames)

    def reason(self, error: BaseException) -> str:
        """What a library's error says, without this place's secrets."""
        if self.on_the_web and error.__cause__ and isinstance(error, FileNotFoundError):
            error = error.__cause__  # fsspec calls every failure "not found"
        if status := getattr(error, "status", None):
            return f"the server answered {status} {getattr(error, 'message', '')}".strip()
        if isinstance(error, FileNotFoundError):
            return "No such file"
        reason = str(getattr(error, "strerror", None) or error) or type(error).__name__
        # A library may quote a piece of the URL, or spell it in its own way.
        public = set(re.split(r"[:/@?&]", self.public))
        for secret in set(re.split(r"[:/@?&]", self.url)) - public:
            reason = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", reason)
        return reason.rstrip(".")

    @contextmanager
    def reporting(self, action: str) -> Iterator[None]:
        """Turn the system's or the store's refusal into a message that names this place."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, OSError) and not self.raised(error):
                raise
            raise InputError(f"Cannot {action} {self}: {self.reason(error)}.") from None

    @contextmanager
    def locked(self, guarded: Location) -> Iterator[None]:
        """Hold this file as the lock on `guarded`, where there are locks. It dies with the process."""
        if not self.local:
            yield
            return
        with guarded.reporting("write"):
            os.makedirs(self.parent.path, exist_ok=True)
            lock = open(self.path, "ab")  # noqa: SIM115
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Its holder may have removed it since we opened it.
                ours = os.path.samestat(os.fstat(lock.fileno()), os.stat(self.path))
            except BlockingIOError, FileNotFoundError:
                ours = False
            except OSError:  # Lustre may have no locks
                ours = True
            if not ours:
                raise InputError(f"Another run is writing to {guarded}. Wait for it, or choose another path.")
            try:
                yield
            finally:
                self.remove()

    @contextmanager
    def replacing(self, check: Callable[[], None] = lambda: None) -> Iterator[IO[bytes]]:
        """A file that takes this name only once it is whole, and `check` has raised nothing."""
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
                check()
                # An object store moves by copying, and its `mv` would read brackets as a glob.
                move = os.replace if self.local else self.fs.cp_file if self.fs.async_impl else self.fs.mv
                move(pending.path, self.path)
            finally:
                with suppress(InputError):
                    pending.remove()


def protect(output: Location, inputs: Iterable[Location]) -> None:
    """Refuse an output that would replace an input, or a folder that holds one."""
    if output.on_the_web:
        raise InputError(
            f"{output} is a web address, which can be read but not written. Choose another path."
        )
    for place in inputs:
        if output.holds(place):
            raise InputError(
                f"Writing {output} would overwrite {place}, which this run reads. Choose another path."
            )
