"""The parts of Xet's formats that the Hub's stand-in needs, for uncompressed chunks.

A xorb is a run of chunks, each behind a header of 8 bytes. A shard says which chunks make a file.
"""

import struct

CHUNK = 2**16
_ENTRY = 48  # Bytes in each of a shard's records.
_HAS_VERIFICATION, _HAS_SHA256 = 1 << 31, 1 << 30


def pack(data):
    """The chunks of `data`, each with its header."""
    chunks = [data[start : start + CHUNK] for start in range(0, len(data), CHUNK)]
    return [(b"\0" + len(chunk).to_bytes(3, "little")) * 2 + chunk for chunk in chunks]


def _unpack(xorb):
    chunks, start = [], 0
    while xorb[start : start + 1] == b"\0":
        assert xorb[start + 4] == 0, "The chunk is compressed."
        end = start + 8 + int.from_bytes(xorb[start + 1 : start + 4], "little")
        chunks.append(xorb[start + 8 : end])
        start = end
    return chunks


def files_in(shard, xorbs):
    """The contents of each file that an uploaded shard describes."""
    start = _ENTRY
    while shard[start : start + 32] != b"\xff" * 32:
        flags, count = struct.unpack_from("<II", shard, start + 32)
        chunks = []
        for term in range(1, count + 1):
            *words, first, end = struct.unpack_from("<4Q8xII", shard, start + term * _ENTRY)
            chunks += _unpack(xorbs["".join(f"{word:016x}" for word in words)])[first:end]
        yield b"".join(chunks)
        records = 1 + count + count * bool(flags & _HAS_VERIFICATION) + bool(flags & _HAS_SHA256)
        start += records * _ENTRY


def reconstruction(data, name, url):
    """The answer that tells a client to fetch all of `pack(data)` from `url`."""
    chunks = pack(data)
    every, size = {"start": 0, "end": len(chunks)}, sum(map(len, chunks))
    place = {"range": every, "url": url, "url_range": {"start": 0, "end": size - 1}}
    return {
        "offset_into_first_range": 0,
        "terms": [{"hash": name, "unpacked_length": len(data), "range": every}],
        "fetch_info": {name: [place]},
    }
