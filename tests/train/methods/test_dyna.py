"""`dyna` on a small game of catch, whose right play is known."""

import datasets
import numpy as np
import pytest
import torch

import pong_mcts
from pong_mcts.dynamics import LoggedRallies, Simulation
from pong_mcts.errors import DataError
from pong_mcts.nets import mlp
from pong_mcts.spec import COURT_COLOUR
from pong_mcts.train.methods.dyna import MODEL, Imagination, ObjectPolicy

LENGTH, HEIGHTS, MOVES = 8, (40, 44, 48, 52, 56), {2: -4, 3: 4}

pytestmark = pytest.mark.filterwarnings("ignore:.*scoreboard")


@pytest.fixture(autouse=True)
def short_fits(monkeypatch):
    monkeypatch.setattr(mlp, "BATCH", 128)
    monkeypatch.setattr(mlp, "_MOST_EPOCHS", 8)


def frame(step, ball, paddle):
    drawn = np.full((96, 96, 3), COURT_COLOUR, np.uint8)
    drawn[paddle - 2 : paddle + 3, 84:86], drawn[50:55, 10:12] = (92, 186, 92), (213, 130, 74)
    if step > 0:
        drawn[ball, 46 + 4 * step] = 236
    return drawn


def play(policy, ball):
    """The frames, the actions and the point: 1 if the paddle ends level with the ball."""
    frames, actions, paddle = [], [], 48
    for step in range(LENGTH):
        frames.append(frame(step, ball, paddle))
        point = 1.0 if paddle == ball else -1.0
        actions.append(policy(frames))
        paddle = int(np.clip(paddle + MOVES.get(actions[-1], 0), HEIGHTS[0], HEIGHTS[-1]))
    return frames, actions, point


def random_games(count, only_won=False):
    rng, games = np.random.default_rng(0), []
    while len(games) < count:
        game = play(lambda _: int(rng.integers(6)), HEIGHTS[len(games) % len(HEIGHTS)])
        games += [game] * (game[2] > 0 or not only_won)
    frames, actions, points = map(np.array, zip(*games, strict=True))
    frames, actions = np.concatenate(frames), actions.ravel()
    ids, steps = np.divmod(np.arange(len(actions)), LENGTH)
    last = steps == LENGTH - 1
    columns = {"action": actions, "reward": points[ids] * last}
    columns |= {"episode_id": ids, "step": steps, "terminated": last, "truncated": steps < 0}
    shape = datasets.Array3D((96, 96, 3), "uint8")
    rest = datasets.Dataset.from_dict(columns)
    seen = datasets.Dataset.from_dict({"observation": frames}, datasets.Features(observation=shape))
    return datasets.concatenate_datasets([seen, rest], axis=1)


@pytest.mark.slow
def test_it_learns_to_catch_from_random_play(tmp_path):
    pong_mcts.fit("dyna", random_games(150), out=tmp_path, steps=160, batch=128)
    agent = pong_mcts.load_agent(tmp_path)

    def policy(frames):
        stack = np.stack([frames[0]] * 3 + frames)[None, -4:]
        return int(agent.act(stack, [None]).probabilities.argmax())

    assert [play(policy, ball)[2] for ball in HEIGHTS] == [1] * len(HEIGHTS)


@pytest.mark.parametrize("pessimism", [True, False])
def test_only_pessimism_shows_a_miss_to_a_model_of_games_without_one(pessimism):
    store = pong_mcts.make_loader(random_games(100, only_won=True), batch_size=1, window=1).store
    torch.manual_seed(0)
    imagination = Imagination(Simulation(LoggedRallies.from_store(store), MODEL), 64, pessimism)
    imagination.restart()
    returns = imagination.play(ObjectPolicy(), discount=0).returns  # Of random play.
    won, lost = (returns == 1).sum(), (returns == -1).sum()
    assert won > 10 and (lost > won if pessimism else lost == 0)


@pytest.mark.parametrize("only_won", [True, False])
def test_only_a_player_that_won_is_cloned(only_won, tmp_path):
    games, weights = random_games(20, only_won), set()
    for cloning in (0, 1):
        out = tmp_path / str(cloning)
        pong_mcts.fit("dyna", games, out=out, steps=2, batch=16, cloning=cloning)
        weights.add(pong_mcts.load_network(out).head.weight.detach().numpy().tobytes())
    assert len(weights) == (2 if only_won else 1)


def test_games_without_a_point_are_refused(tmp_path):
    games = random_games(3).remove_columns("reward").add_column("reward", [0.0] * 3 * LENGTH)
    with pytest.raises(DataError, match="No rally"):
        pong_mcts.fit("dyna", games, out=tmp_path, batch=8)


def test_a_run_is_shown_on_the_game_page(short_games, tmp_path):
    pong_mcts.fit("dyna", short_games, out=tmp_path / "run", steps=2, batch=16)
    pong_mcts.view(short_games, tmp_path / "page.html", agent=tmp_path / "run")
    assert '"scores"' in (tmp_path / "page.html").read_text()
