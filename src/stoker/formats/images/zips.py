"""Members of zip files. The directory is read once, for the index; after that a member is a byte range."""

import re
import struct
import zipfile
import zlib
from collections import defaultdict

import numpy as np

from stoker.core.arrays import Bytes, Ints
from stoker.core.errors import FormatError
from stoker.core.pixels import MOST_BYTES
from stoker.core.strings import decode
from stoker.io.files import Files
from stoker.io.seekable import SeekableFile

PLAIN = -1  # The method of a record that is a file of its own.

_SEPARATOR = re.compile(r"@[/\\]")
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # The signature, and the sizes of the name and the extra field.
_MOST_HEADER_BYTES = _LOCAL_HEADER.size + 2 * 0xFFFF
_ENCRYPTED, _UTF8 = 0x1, 0x800
_ZIP_ERRORS = (zipfile.BadZipFile, NotImplementedError, OSError, OverflowError, ValueError, struct.error)


def split_members(paths: list[str]) -> dict[int, str]:
    """Replace each `a.zip@/b.jpg` in `paths` with `a.zip`, and return the members by position."""
    splits = {i: _SEPARATOR.split(path, maxsplit=1) for i, path in enumerate(paths) if "@" in path}
    names = sorted({split[0] for split in splits.values() if len(split) == 2})
    sizes = Files.open(names).sizes
    # What is neither a file nor named as a zip file is a folder whose name ends in "@".
    archives = {
        name for name, size in zip(names, sizes, strict=True) if size >= 0 or name.lower().endswith(".zip")
    }
    members = {}
    for i, split in splits.items():
        if len(split) == 2 and split[0] in archives:
            paths[i], members[i] = split[0], split[1].replace("\\", "/")
    return members


def _directory(files: Files, file: int) -> dict[str, tuple[zipfile.ZipInfo, int]]:
    """Return each member's entry, and a position in the file that its data does not pass."""
    try:
        with zipfile.ZipFile(SeekableFile(files, file)) as archive:
            entries = sorted(archive.infolist(), key=lambda entry: entry.header_offset)
    except _ZIP_ERRORS as error:
        problem = f"cannot be read as a zip file ({error}). It may be cut short; copy it again."
        raise FormatError(problem, file=files.paths[file]) from None
    size, directory = int(files.sizes[file]), {}
    for entry, end in zip(entries, [*(entry.header_offset for entry in entries[1:]), size], strict=False):
        names = [entry.filename]
        if not (entry.flag_bits & _UTF8 or entry.orig_filename.isascii()):  # Often it is UTF-8 all the same.
            names.append(decode(np.frombuffer(entry.orig_filename.encode("cp437"), np.uint8)))
        for name in names:
            last = entry.header_offset + _MOST_HEADER_BYTES + entry.compress_size
            directory[name.replace("\\", "/").lstrip("/")] = entry, min(end, last, size)
    return directory


def _refusal(entry: zipfile.ZipInfo, end: int) -> str | None:
    if entry.flag_bits & _ENCRYPTED:
        return "is encrypted"
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return f"is packed with method {entry.compress_type}; only stored and deflated members can be read"
    if entry.file_size > MOST_BYTES:
        return f"has {entry.file_size:,} bytes, more than the limit of {MOST_BYTES:,}"
    if not 0 <= entry.header_offset <= end - _LOCAL_HEADER.size - entry.compress_size:
        return "does not lie where the directory says; the zip file is damaged"
    return None


def locate(
    files: Files, members: dict[int, str], file: Ints, offsets: Ints, sizes: Ints
) -> tuple[Ints, dict[int, str]]:
    """Set the byte range of each member. Return the other arguments of `unpack`, and what cannot be read."""
    packing = np.full((len(file), 4), PLAIN, np.int64)
    wanted = defaultdict(list)
    problems: dict[int, str] = {}
    for record in members:
        wanted[int(file[record])].append(record)
    for number, records in wanted.items():
        try:
            directory = _directory(files, number)
        except FormatError as error:
            problems |= dict.fromkeys(records, str(error))
            continue
        for record in records:
            found = directory.get(members[record])
            if found and not (refusal := _refusal(*found)):
                entry, end = found
                offsets[record], sizes[record] = entry.header_offset, end - entry.header_offset
                packing[record] = entry.compress_type, entry.compress_size, entry.file_size, entry.CRC
            else:
                refusal = refusal if found else "is not there"
                problems[record] = f"{files.paths[number]}: the member {members[record]!r} {refusal}."
    return packing, problems


def unpack(data: Bytes, method: int, packed_size: int, size: int, checksum: int) -> Bytes:
    """Return the content of the member whose header starts `data`. Raises `ValueError` if it is damaged."""
    signature, *skipped = _LOCAL_HEADER.unpack_from(data.data)
    content = data[_LOCAL_HEADER.size + sum(skipped) :][:packed_size]
    if method == zipfile.ZIP_DEFLATED:
        try:
            content = np.frombuffer(zlib.decompressobj(-15).decompress(content.data, size + 1), np.uint8)
        except zlib.error as error:
            raise ValueError(f"the zip member is damaged ({error})") from None
    if signature != b"PK\3\4" or len(content) != size or zlib.crc32(content.data) != checksum:
        raise ValueError("the zip member is damaged (its checksum is wrong)")
    return content
