"""Things set aside between two passes, on disk and not in memory."""

import pickle
import tempfile
import weakref
from collections.abc import Iterator

from gpuprior.errors import ResourceError


class Spool[T]:
    """Its file has no name, so no other user can read it, and no kill can leave it behind."""

    def __init__(self) -> None:
        self._file, self._count = tempfile.TemporaryFile(), 0  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, item: T) -> None:
        try:
            pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        except OSError as error:
            raise ResourceError(
                f"Cannot set scored rows aside in {tempfile.gettempdir()}: {error.strerror}. "
                "Point TMPDIR at a folder with more room."
            ) from None
        self._count += 1

    def __iter__(self) -> Iterator[T]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))
