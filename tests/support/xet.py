"""Reads what the Xet client uploads: xorbs, which hold chunks, and shards, which make files of them."""

import struct

import pyarrow as pa

_RECORD = 48  # every record of a shard has this size
_HAS_PROOFS, _HAS_SHA256 = 1 << 31, 1 << 30
_RAW, _GROUPED = 0, 2


def chunks_of(xorb):
    chunks, at = [], 0
    while at < len(xorb) and xorb[at] == 0:  # a chunk's header begins with its version; a footer does not
        stored, scheme = int.from_bytes(xorb[at + 1 : at + 4], "little"), xorb[at + 4]
        size = int.from_bytes(xorb[at + 5 : at + 8], "little")
        chunk = xorb[at + 8 : at + 8 + stored]
        if scheme != _RAW:
            chunk = pa.decompress(chunk, size, "lz4", asbytes=True)
        chunks.append(_ungrouped(chunk) if scheme == _GROUPED else chunk)
        at += 8 + stored
    return chunks


def files_of(shard, xorbs):
    records = (shard[at : at + _RECORD] for at in range(_RECORD, len(shard), _RECORD))
    while (header := next(records))[:32] != b"\xff" * 32:
        flags, count = struct.unpack_from("<II", header, 32)
        terms = [struct.unpack("<4Q8xII", next(records)) for _ in range(count)]
        for _ in range(count * bool(flags & _HAS_PROOFS) + bool(flags & _HAS_SHA256)):
            next(records)
        yield b"".join(
            b"".join(xorbs["".join(f"{word:016x}" for word in name)][start:end])
            for *name, start, end in terms
        )


def _ungrouped(grouped):
    chunk, at = bytearray(len(grouped)), 0
    for offset in range(4):
        size = len(range(offset, len(grouped), 4))
        chunk[offset::4] = grouped[at : at + size]
        at += size
    return bytes(chunk)
