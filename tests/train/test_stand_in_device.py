"""Training and play on a device that is not the CPU. The cases are in `support/on_stand_in.py`."""

import json
import os

import pytest
from oracles import ROOT, run_python
from torch.utils import backend_registration

from pong_mcts.train.methods import METHODS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
        reason="This torch cannot register a device from Python.",
    ),
]


@pytest.fixture(scope="module")
def outcomes(short_games, tmp_path_factory):
    printed = run_python(
        "import runpy; runpy.run_module('on_stand_in', run_name='__main__')",
        short_games,
        cwd=tmp_path_factory.mktemp("stand-in"),
        PYTHONPATH=os.pathsep.join([str(ROOT), str(ROOT / "tests/support")]),
        OMP_NUM_THREADS="1",
    )
    return json.loads(printed)


@pytest.mark.parametrize("method", METHODS)
def test_a_method_trains_resumes_and_plays_as_on_the_cpu(outcomes, method):
    assert "error" not in outcomes[method], outcomes[method]["error"]
    assert outcomes[method]["waits"] == 0


@pytest.mark.parametrize(
    "case", ["backlog", "cores", "dropout", "own_network", "self_taught", "rank", "stand_in"]
)
def test_on_the_device(outcomes, case):
    assert "error" not in outcomes[case], outcomes[case]["error"]
