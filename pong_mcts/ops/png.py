"""Frames to and from PNG bytes."""

import io
import struct
import zlib
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from PIL import Image

from pong_mcts.errors import DataError
from pong_mcts.spec import FRAME_SHAPE


def _chunk(kind: bytes, data: bytes) -> bytes:
    return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)


_UP = 2  # PNG's number for that filter.
_START = b"\x89PNG\r\n\x1a\n" + _chunk(b"IHDR", struct.pack(">IIBBBBB", 96, 96, 8, 2, 0, 0, 0))
_END = _chunk(b"IEND", b"")


def encode_png(frame: np.ndarray) -> bytes:
    if frame.shape != FRAME_SHAPE or frame.dtype != np.uint8:
        raise DataError(f"A frame must be uint8 {FRAME_SHAPE}, got {frame.dtype} {frame.shape}.")
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, format="PNG")
    return buffer.getvalue()


def encode_pngs(frames: np.ndarray) -> list[bytes]:
    """uint8 `[n, 96, 96, 3]` for Parquet, several times as fast as Pillow.

    Pillow tries every filter on every row. Here each row is its difference from the one above,
    under fixed Huffman codes, so that Parquet's own compression finds what the frames share.
    """
    rows = frames.reshape(len(frames), FRAME_SHAPE[0], -1)
    filtered = np.empty((*rows.shape[:2], 1 + rows.shape[2]), np.uint8)
    filtered[:, :, 0], filtered[:, 0, 1:] = _UP, rows[:, 0]
    np.subtract(rows[:, 1:], rows[:, :-1], out=filtered[:, 1:, 1:])
    pngs = []
    for frame in filtered:
        packer = zlib.compressobj(1, strategy=zlib.Z_FIXED)
        pngs.append(_START + _chunk(b"IDAT", packer.compress(frame.data) + packer.flush()) + _END)
    return pngs


def decode_png(data: bytes) -> np.ndarray:
    try:
        with Image.open(io.BytesIO(data), formats=["PNG"]) as image:
            return image_to_frame(image)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"An observation is not a readable PNG ({error}).") from None


def decode_pngs(pngs: Sequence[bytes]) -> np.ndarray:
    """uint8 `[n, 96, 96, 3]`. Those that `encode_pngs` made are read without Pillow's overhead."""
    filtered = np.zeros((len(pngs), FRAME_SHAPE[0], 1 + 3 * FRAME_SHAPE[1]), np.uint8)
    for rows, png in zip(filtered, pngs, strict=True):
        packed = png[len(_START) + 8 : -len(_END) - 4]
        if png == _START + _chunk(b"IDAT", packed) + _END:
            with suppress(ValueError, zlib.error):
                data = zlib.decompressobj().decompress(packed, rows.size + 1)
                rows[:] = np.frombuffer(data, np.uint8).reshape(rows.shape)
    frames = filtered[:, :, 1:].copy()
    for row in range(1, FRAME_SHAPE[0]):
        frames[:, row] += frames[:, row - 1]
    frames = frames.reshape(-1, *FRAME_SHAPE)
    for other in np.flatnonzero((filtered[:, :, 0] != _UP).any(axis=1)).tolist():
        frames[other] = decode_png(pngs[other])
    return frames


def image_to_frame(image: Image.Image) -> np.ndarray:
    # Checked before decoding, so that a huge image is refused at once.
    if image.size != FRAME_SHAPE[:2] or image.mode != "RGB":
        raise DataError(
            f"An observation is a {image.width}x{image.height} {image.mode} image, "
            "expected 96x96 RGB."
        )
    return np.asarray(image)
