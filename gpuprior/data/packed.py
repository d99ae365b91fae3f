"""A column that training holds compressed until it has surveyed them all, or they would set its peak."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import pyarrow as pa

_OPTIONS = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", 1), use_threads=False)


@dataclass(frozen=True, eq=False)
class Packed:
    stream: Any  # in Arrow's pool, which can be given back to the system

    @classmethod
    def of(cls, column: Any) -> Packed:
        batch, sink = pa.record_batch([column], ["column"]), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema, options=_OPTIONS) as writer:
            writer.write(batch)
        exact = pa.allocate_buffer(sink.tell())  # the sink has room to spare
        pa.FixedSizeBufferWriter(exact).write(sink.getvalue())
        return cls(exact)

    def unpacked(self) -> Any:
        return _unpacked(self)

    def __getitem__(self, rows: slice) -> Any:
        return self.unpacked()[rows]


@lru_cache(16)
def _unpacked(packed: Packed) -> Any:
    """Remembered, since one look at a column asks for it several times."""
    return pa.ipc.open_stream(packed.stream).read_next_batch().column(0)
