import json
import re

import pytest
from oracles import run_python
from PIL import Image

import pong_mcts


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


def test_a_dataset_may_have_a_config_that_the_release_lacks(cli, tmp_path):
    data, options = tmp_path / "data", ("--episodes", 1, "--max-steps", 5, "--workers", 1)
    manifest = json.loads(cli("collect", data, "--agent", "random", *options, "--json")[1])
    manifest["configs"]["mine"] = manifest["configs"].pop("light")
    (data / "manifest.json").write_text(json.dumps(manifest))
    export = "export", data, tmp_path / "rows.safetensors", "--config"
    assert "Unknown config 'lite'" in cli(*export, "lite")[2]
    assert "Exported 5 rows of mine" in cli(*export, "mine")[1]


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
def test_a_small_quickstart_goes_all_the_way(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "quickstart").mkdir()
    (tmp_path / "quickstart/mine.txt").write_text("mine")
    monkeypatch.setattr("pong_mcts.cli.main.QUICKSTART", (2, 2, 1))
    result = json.loads(cli("quickstart", "--json")[1])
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


# Each command, and a part of its refusal.
REFUSED_AT_ONCE = {
    "train bc --out new --device gpu": "Unknown device 'gpu'",
    "train bc missing --out new": "missing does not exist",
    "train bc full --out new": "no manifest.json",
    "train bc --out new --init missing": "no run or checkpoint at missing",
    "train bc --out new --config lite": "Unknown config",
    "train bc --out new --task hard": "Unknown task",
    "train bc --out new --eval-episodes 0": "eval_episodes must be",
    "train bc --out full --resume": "not empty",
    "train ppo --out new": "Unknown method",
    "train impala --online --out new --steps 0": "steps must be",
    "train expert --out new --teacher me": "Unknown teacher",
    "quickstart --out full": "not empty",
    "quickstart --seed -1": "seed must be",
    "eval missing": "no run or checkpoint at missing",
    "eval expert --protocol v5": "Unknown protocol",
    "eval expert --device cuda0": "Unknown device",
    "eval expert --temperature -1": "temperature must be",
    "eval expert --video new.mp4": "must end in .gif",
    "eval expert --method nowhere.py:Mine": "cannot be loaded",
    "eval nowhere.py:act": "cannot be loaded",
    "push missing a/b": "missing does not exist",
    "push full b": "org/name",
    "act --store mongodb://127.0.0.1:1 --steps 0": "steps must be",
    "build new --config lite": "Unknown config",
    "build full": "not empty",
    "build new --ray somewhere": "HOST:PORT",
    "collect full --episodes 1": "not empty",
    "collect new --episodes 1 --epsilon 2": "epsilon must be",
    "collect new --episodes 1 --agent missing": "no run or checkpoint",
    "verify missing": "missing does not exist",
    "import missing.npz new": "missing.npz",
    "export missing new": "missing does not exist",
    "export new --task replay --format csv": "Unknown format",
    "publish missing a/b": "missing does not exist",
    "view --out full/mine.gif": "already exists",
    "view --frame-stack 9": "frame_stack must be",
    "benchmark ppo --out new": "Unknown method",
    "benchmark bc --out full": "not empty",
    "benchmark bc --out new --lr -1": "learning_rate must be",
    "benchmark bc --out new --seeds 0": "seeds must be",
    "benchmark bc --out new --source missing": "missing does not exist",
    "tune bc --task replay --out new --over lr=1,-1": "learning_rate must be",
    "tune bc --task replay --out new --over sharpness=1": "Unknown setting",
    "compare missing": "missing does not exist",
    "compare full --plot new.jpg": "must end in",
    "rank random --task replay --estimator guess": "Unknown estimator",
    "rank missing --task replay": "no run or checkpoint",
    "cache --fill hard": "Unknown task",
}


def test_a_mistake_is_refused_before_torch_is_imported(tmp_path):
    code = """
import sys
from pong_mcts.cli.main import main
for command in sys.argv[1:]:
    sys.argv[1:] = command.split()
    try:
        main()
    except SystemExit as refusal:
        print(refusal)
    assert "torch" not in sys.modules, command
"""
    (tmp_path / "full").mkdir()
    (tmp_path / "full/mine.gif").touch()
    refusals = run_python(code, *REFUSED_AT_ONCE, cwd=tmp_path).splitlines()
    for refusal, message in zip(refusals, REFUSED_AT_ONCE.values(), strict=True):
        assert message in refusal


def test_the_help_of_train_lists_the_methods_and_their_adapted_defaults(cli):
    assert "Discrete implicit Q-learning." in cli("train", "--help")[1]
    said = " ".join(cli("train", "cql", "--help")[1].split())
    assert "pong-mcts train cql [OPTIONS]" in said and "; on expert data, 1.0" in said
