import json
import re

import pytest
from PIL import Image

import pong_mcts
from pong_mcts.cli.quickstart import quickstart


def test_the_version(cli):
    assert cli("--version")[:2] == (0, f"pong-mcts {pong_mcts.__version__}\n")


def test_eval_plays_sticky_games_and_does_not_normalise_cut_ones(cli):
    said = cli("eval", "random", "--episodes", 1, "--max-steps", 2, "--workers", 1)[1]
    assert "under sticky" in said and "no normalised score" in said


def test_collect_then_info(cli, tmp_path):
    options = "--episodes", 2, "--simulations", 2, "--max-steps", 10, "--protocol", "v4"
    code, out, _ = cli("collect", tmp_path / "new", *options, "--workers", 1, "--json")
    train = json.loads(out)["configs"]["light"]["splits"]["train"]
    assert (code, train["rows"], train["protocols"]) == (0, 20, ["v4"])
    assert json.loads(cli("info", tmp_path / "new", "--json")[1]) == json.loads(out)
    assert re.search(r"light +train +2 +20 ", cli("info", tmp_path / "new")[1])


def test_build_one_config_into_the_working_folder(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli("build", ".", "--config", "episodes", "--episodes", 3)[0] == 0
    configs = json.loads(cli("info", ".", "--json")[1])["configs"]
    assert list(configs) == ["episodes"] and configs["episodes"]["splits"]["train"]["rows"] == 3


def test_eval_prints_scores_and_writes_a_gif(cli, tmp_path):
    video = tmp_path / "game.gif"
    options = "--episodes", 2, "--max-steps", 150, "--workers", 1, "--video", video, "--json"
    code, out, _ = cli("eval", "random", "--protocol", "v4", *options)
    result = json.loads(out)
    assert (code, result["lengths"]) == (0, [150, 150])
    assert result["mean_return"] == sum(result["returns"]) / 2 < 0
    with Image.open(video) as gif:
        assert gif.size == (160, 210) and gif.n_frames > 100
        gif.seek(50)
        assert gif.convert("RGB").getpixel((2, 100)) == (144, 72, 17)


@pytest.mark.slow
def test_a_small_quickstart_goes_all_the_way(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "quickstart").mkdir()
    (tmp_path / "quickstart/mine.txt").write_text("mine")
    result = quickstart(games=2, steps=2, episodes=1)
    assert result["returns"][0] < -10  # Two updates teach nothing, and the score must show it.
    assert result["video"] == str(tmp_path / "quickstart-2/game.gif")
    assert Image.open(result["video"]).n_frames > 500
    assert [path.name for path in (tmp_path / "quickstart").iterdir()] == ["mine.txt"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("info missing", "missing does not exist"),
        ("info full/missing", "missing does not exist"),
        ("info no/such", "no folder no/such"),
        ("info full", "no manifest.json"),
        ("info full/mine.gif", "is a file"),
        ("build full", "not empty"),
        ("build full/mine.gif", "is a file"),
        ("build full/mine.gif/below --config episodes", "mine.gif"),
        ("build new --episodes 0", "episodes must be"),
        ("build new --episodes 100000", "episodes must be a whole number from 1 to"),
        ("build new --config lite", "Unknown config 'lite'"),
        ("build new --workers 0", "workers must be"),
        ("collect full --episodes 1", "not empty"),
        ("collect new --episodes 0", "episodes must be"),
        ("collect new --episodes 1 --epsilon nan", "epsilon must be"),
        ("collect new --episodes 1 --protocol v5", "v4, sticky"),
        ("collect new --episodes 1 --simulations -1", "simulations must be"),
        ("collect new --episodes 1 --seed -1", "seed must be"),
        ("collect new --episodes 1 --agent missing", "no run or checkpoint at missing"),
        ("train bc missing --out new", "missing does not exist"),
        ("train bc --out full", "not empty"),
        ("train bc --out full --resume", "not empty"),
        ("train bc --out new --steps 0", "steps must be"),
        ("train bc --out new --core rnn", "Unknown core"),
        ("train bc --out new --config lite", "Unknown config"),
        ("train bc --out new --device tpu", "device 'tpu'"),
        ("train expert --out full", "not empty"),
        ("train expert --out new --steps 0", "steps must be"),
        ("eval full", "no checkpoint"),
        ("eval full/mine.gif", "damaged"),
        ("eval expert --episodes 0", "episodes must be"),
        ("eval random --simulations 5", "no world model"),
        ("eval random --video full/mine.gif", "already exists"),
        ("eval random --video new.mp4", "must end in .gif"),
        ("quickstart --out full", "not empty"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(
    cli, tmp_path, monkeypatch, command, message
):
    monkeypatch.chdir(tmp_path)
    mine = tmp_path / "full/mine.gif"
    mine.parent.mkdir()
    mine.write_text("mine")
    code, out, error = cli(*command.split(), "--json")
    assert (code, out) == (1, "")
    assert message in error and "\n" not in error
    assert sorted(tmp_path.rglob("*")) == [mine.parent, mine] and mine.read_text() == "mine"
