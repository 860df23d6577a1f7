"""Find the members of a zip archive in its file, and check or correct their checksums. Both .pt and .npz are zips."""

import struct
import zipfile
import zlib
from pathlib import Path
from typing import IO

from gradstore.files.inputs import InputFile

_LOCAL_HEADER = struct.Struct("<26x2H")  # ends with the lengths of the name and of the extra field
_DIRECTORY_ENTRY = struct.Struct("<28x3H12x")  # the same lengths, and the comment's
_HAS_DESCRIPTOR = 8
_BLOCK_BYTES = 1 << 20


def data_offset(stream: IO[bytes], member: zipfile.ZipInfo) -> int:
    stream.seek(member.header_offset)
    if not (header := stream.read(_LOCAL_HEADER.size)).startswith(b"PK\x03\x04"):
        raise ValueError(f"the header of {member.filename!r} is missing")
    return member.header_offset + len(header) + int(sum(_LOCAL_HEADER.unpack(header)))


def check_checksums(file: InputFile, kind: str) -> None:
    with file.parse(kind) as stream, zipfile.ZipFile(stream) as archive:
        if damaged := archive.testzip():
            raise ValueError(f"{damaged!r} does not match its checksum")


def update_checksums(path: Path) -> None:
    """Rewrite the CRC-32 of each uncompressed member in place, after its data was replaced."""
    with path.open("r+b") as stream:
        if stream.read(2) != b"PK":  # the old format of `torch.save` has no checksums
            return
        archive = zipfile.ZipFile(stream)
        entry = archive.start_dir
        for member in archive.infolist():
            if member.compress_type == zipfile.ZIP_STORED:
                stream.seek(start := data_offset(stream, member))
                checksum = 0
                for done in range(0, member.file_size, _BLOCK_BYTES):
                    checksum = zlib.crc32(stream.read(min(_BLOCK_BYTES, member.file_size - done)), checksum)
                descriptor = start + member.file_size + 4 * (stream.read(4) == b"PK\x07\x08")
                for offset in (
                    entry + 16,
                    descriptor if member.flag_bits & _HAS_DESCRIPTOR else member.header_offset + 14,
                ):
                    stream.seek(offset)
                    stream.write(checksum.to_bytes(4, "little"))
            stream.seek(entry)
            entry += _DIRECTORY_ENTRY.size + sum(_DIRECTORY_ENTRY.unpack(stream.read(_DIRECTORY_ENTRY.size)))
