import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pong_mcts.errors import DataError
from pong_mcts.ops.png import decode_png, decode_pngs, encode_png, encode_pngs


@given(st.integers(0, 2**31), st.sampled_from([0, 0.01, 1]))
def test_opencv_and_pillow_read_back_any_frames(seed, density):
    rng = np.random.default_rng(seed)
    frames = rng.integers(256, size=(2, 96, 96, 3), dtype=np.uint8)
    frames[rng.random(frames.shape) >= density] = 72
    ours = encode_pngs(frames)
    assert np.array_equal(decode_pngs([*ours, *map(encode_png, frames)]), [*frames, *frames])
    with pytest.raises(DataError, match="not a readable PNG"):
        decode_pngs([ours[0][:60]])
    for frame, png in zip(frames, encode_pngs(frames), strict=True):
        assert np.array_equal(decode_png(png), frame)
        assert np.array_equal(
            cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_COLOR_RGB), frame
        )
