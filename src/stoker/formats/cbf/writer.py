"""Writing CBF. Each portion is a chunk."""

import io
from collections.abc import Callable

import numpy as np

from stoker.core.arrays import Bytes, as_bytes, offsets_of
from stoker.core.stream import Stream
from stoker.formats.cbf import layout
from stoker.formats.writing import Writer, glued, is_labels, narrowed, raw, refuse_empty, sparse_frames
from stoker.source.portions import Portion


class CbfWriter(Writer):
    name = "CBF"
    needs_frames = needs_classes = True

    @classmethod
    def holds(cls, stream: Stream) -> bool:
        return stream.kind == "sparse" or (stream.is_array and stream.frame_bytes > 0)

    def open(self, create: Callable[[str], io.BufferedWriter]) -> None:
        super().open(create)
        self.offset = self.out["data"].write(layout.START.pack(layout.MAGIC, layout.VERSION))
        self.chunks: list[tuple[int, int, int]] = []

    def encode(self, portion: Portion) -> tuple[list[Bytes], int, int]:
        blocks, sizes = [], np.zeros(len(portion), "<u4")
        for name, stream in self.streams.items():
            if stream.kind == "sparse" or is_labels(stream):
                rows, counts = sparse_frames(portion, name, stream)
                entries = np.diff(rows.indptr[offsets_of(counts)])
                body = [raw(entries.astype("<u4")), raw(rows.values, entries), raw(rows.indices, entries)]
                body.append(raw(np.diff(rows.indptr).astype("<i4"), counts))
            else:
                frames, counts = narrowed(portion, name, np.float32)
                body = [raw(frames, counts)]
            refuse_empty(self.name, name, portion.ids, counts)
            blocks.append(glued(raw(counts.astype("<u4")), *body).data)
            sizes = np.maximum(sizes, counts.astype("<u4"))
        return [as_bytes(sizes), *blocks], len(portion), int(sizes.sum())

    def write(self, encoded: tuple[list[Bytes], int, int]) -> None:
        blocks, sequences, samples = encoded
        self.chunks.append((self.offset, sequences, samples))
        self.offset += sum(self.out["data"].write(block.data) for block in blocks)

    def finish(self) -> None:
        header = layout.HEADER.pack(layout.MAGIC, len(self.chunks), len(self.streams))
        for name, stream in self.streams.items():
            storage = layout.SPARSE if stream.kind == "sparse" or is_labels(stream) else layout.DENSE
            dimension = stream.classes if is_labels(stream) else np.prod(stream.frame_shape, dtype=np.int64)
            header += layout.STREAM_HEAD.pack(storage, len(name.encode())) + name.encode()
            header += layout.STREAM_TAIL.pack(layout.FLOAT32, dimension)
        chunks = np.array(self.chunks, layout.CHUNK).tobytes()
        self.out["data"].write(header + chunks + layout.END.pack(self.offset))
