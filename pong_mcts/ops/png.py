"""Frames to and from PNG bytes."""

import io

import numpy as np
from PIL import Image

from pong_mcts.errors import DataError
from pong_mcts.spec import FRAME_SHAPE


def encode_png(frame: np.ndarray) -> bytes:
    if frame.shape != FRAME_SHAPE or frame.dtype != np.uint8:
        raise DataError(f"A frame must be uint8 {FRAME_SHAPE}, got {frame.dtype} {frame.shape}.")
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, format="PNG")
    return buffer.getvalue()


def decode_png(data: bytes) -> np.ndarray:
    try:
        with Image.open(io.BytesIO(data), formats=["PNG"]) as image:
            return image_to_frame(image)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"An observation is not a readable PNG ({error}).") from None


def image_to_frame(image: Image.Image) -> np.ndarray:
    # Checked before decoding, so that a huge image is refused at once.
    if image.size != FRAME_SHAPE[:2] or image.mode != "RGB":
        raise DataError(
            f"An observation is a {image.width}x{image.height} {image.mode} image, "
            "expected 96x96 RGB."
        )
    return np.asarray(image)
