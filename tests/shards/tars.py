"""Seeded samples, and tars of them written by the standard library."""

import io
import tarfile

import numpy as np

import stoker as st


def npy(array, **options):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, np.asanyarray(array), **options)
    return stream.getvalue()


def tar(members, form=tarfile.PAX_FORMAT):
    """`members` are pairs of a name and its bytes, or of a name and the fields of its header."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=form) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.mtime = 0.5 if form == tarfile.PAX_FORMAT else 0  # A fraction takes a PAX header.
            for key, value in (data if isinstance(data, dict) else {"size": len(data)}).items():
                setattr(info, key, value)
            archive.addfile(info, None if isinstance(data, dict) else io.BytesIO(data))
    return stream.getvalue()


def samples(count, seed=0, longest=40):
    rng = np.random.default_rng(seed)
    return {
        f"s{seed}/u{i}": {"cls": i, "npy": rng.random((rng.integers(1, longest), 3), "f4"), "txt": f"é {i}"}
        for i in range(count)
    }


def members_of(records):
    return [
        (f"{key}.{field}", npy(value) if field == "npy" else str(value).encode())
        for key, record in records.items()
        for field, value in record.items()
    ]


def write_shards(folder, counts, pack=bytes, longest=40):
    """Write `0.tar` and so on, and return all their records."""
    truth = {}
    for i, count in enumerate(counts):
        truth.update(records := samples(count, i, longest))
        (folder / f"{i}.tar").write_bytes(pack(tar(members_of(records))))
    return truth


def read_all(source, packer=None, **options):
    """Return the (id, record) pairs of one epoch."""
    pairs = []
    for batch in st.Reader(source, packer or st.Sequences(7), **{"shuffle": False, **options}):
        for row, key in enumerate(batch.ids):
            timed = {name for name, (data, _) in batch.items() if getattr(data, "ndim", 0) > 1}
            pairs.append(
                (key, {n: x[row][: size[row]] if n in timed else x[row] for n, (x, size) in batch.items()})
            )
    return pairs


def assert_holds(pairs, truth):
    assert sorted(key for key, _ in pairs) == sorted(truth)
    np.testing.assert_equal(dict(pairs), truth)
