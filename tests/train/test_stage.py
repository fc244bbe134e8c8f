import json

import pytest

from pong_mcts.train.stage import Curve


def test_a_point_that_does_not_fit_on_the_disk_leaves_the_curve_whole(tmp_path):
    resource = pytest.importorskip("resource")
    curve = Curve(path := tmp_path / "curve.json", 0, 100, "update")
    for step in range(1, 21):
        curve.add(step, {"loss": 1.0}, {})
    curve.close()  # TensorBoard's thread must not meet the limit.
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    curve.points.append({"step": 21, "loss": 1.0})
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 5, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            curve._write()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before and len(json.loads(before)) == 20
