"""Each example, run small. d3rlpy's needs an environment of its own: `scripts/test_peers`."""

import re
import runpy

import pytest
from oracles import ROOT

import pong_mcts

SMALL = {
    "q_learning": {"config": "light", "updates": 3},
    "with_lightning": {"updates": 3},
    "with_trainer": {"config": "light", "updates": 3},
    "own_games": {"out": "mine"},
}


def test_none_is_left_out():
    assert {path.stem for path in ROOT.glob("examples/*.py")} == {*SMALL, "with_d3rlpy", "probes"}


def test_probes_read_the_paddle_from_hidden_states(all_players, tmp_path, capsys):
    main = runpy.run_path(str(ROOT / "examples/probes.py"))["main"]
    main(all_players, tmp_path / "probes.png", stride=1)
    errors = {line[:24].strip(): line[24:].split() for line in capsys.readouterr().out.splitlines()}
    assert len(errors) == 8 and float(errors["hidden state"][2]) < 15
    assert (tmp_path / "probes.png").is_file()


@pytest.mark.parametrize("name", SMALL)
def test_it_ends_with_the_score_of_a_whole_game(name, short_games, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    main = runpy.run_path(str(ROOT / f"examples/{name}.py"))["main"]
    main(str(short_games), episodes=1, **SMALL[name])
    score = float(re.search(r"Mean return: (.*)", capsys.readouterr().out)[1])
    if name == "own_games":
        assert score == sum(pong_mcts.load("mine", "light")["reward"][:]) > -21
    else:
        assert -21 <= score < -15  # Three updates teach nothing.
