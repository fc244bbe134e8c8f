"""What a user's method says takes effect or is refused, and its state lasts as its weights do."""

import json
import math
import subprocess
import sys
from collections import deque, namedtuple
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import cached_property, partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pydantic import Field, PrivateAttr
from q_method import Rows
from releases import assert_same_weights
from torch import nn

import pong_mcts
from pong_mcts import Term, fit, load_agent, load_network, make_transitions
from pong_mcts.cli.train import parse_settings, parse_values
from pong_mcts.dataset.games import open_games
from pong_mcts.errors import CheckpointError, PongError, TrainingError, UsageError
from pong_mcts.nets.checkpoint import read_tensors, write_tensors
from pong_mcts.run.run import Run
from pong_mcts.train.expert import ExpertSettings
from pong_mcts.train.methods import METHODS, declared_settings, find_method

STACKS = np.random.default_rng(0).integers(256, size=(2, 4, 96, 96, 3), dtype=np.uint8)


class Plain(pong_mcts.Method):
    steps: int = 4
    batch: int = 8
    clip: float | None = 10.0
    limit: float = math.inf

    def loader(self):
        return partial(make_transitions, batch_size=self.batch)

    def network(self, own):
        return Rows()

    def losses(self, network, batch, step):
        return {
            "nll": Term(nn.functional.cross_entropy(network(batch.observations), batch.actions), 8)
        }


def changed(**members):
    return type("Changed", (Plain,), members)


def with_field(name, value):
    return changed(__annotations__={name: type(value)}, **{name: value})


def with_loader(**options):
    return changed(loader=lambda self: partial(Plain.loader(self), **options))


def with_terms(make):
    return changed(losses=lambda self, network, batch, step: make(network(batch.observations)))


def stop_at(last):
    def callback(step, metrics):
        if step == last:
            raise KeyboardInterrupt

    return callback


def scheduled(self, network):
    torch.optim.lr_scheduler.StepLR(optimiser := torch.optim.SGD(network.parameters()), 1)
    return optimiser


@pytest.mark.filterwarnings("ignore:Field name")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: with_field("device", "cpu"), "setting `device`.*Rename it"),
        (lambda: with_field("rate", 0.1), "setting `rate`.*Rename it"),
        (lambda: with_loader(episodes=[0]), "`loader` sets `episodes`"),
        (lambda: with_loader(frame_stack=2), "frame_stack=2, but the default agent"),
        (lambda: changed(loader=lambda self: None), "`loader` must return a partial"),
        (lambda: changed(adapted=lambda self, columns: None), "`adapted` must return a Method"),
        (lambda: changed(for_games=lambda self, returns: [0]), "`for_games` must return the"),
        (lambda: changed(for_games=lambda self, returns: (self, [99])), "the ids it was given"),
        (lambda: changed(rate=lambda self, step: -1), "`rate` must return a finite"),
        (lambda: changed(after_update=lambda self: 0), r"after_update` takes \(self\), but"),
        (lambda: changed(optimizer=lambda self, network: 0), "Spell it `optimiser`"),
        (lambda: changed(optimiser=scheduled), "attached a scheduler"),
        (lambda: changed(updater=lambda *_: lambda *_: 3), "`updater` must return a dict"),
        (
            lambda: type("Sub", (changed(UNUSED_HOOKS=("rate",)),), {"rate": lambda *_: 1}),
            "`Sub.rate` would do nothing",
        ),
        (
            lambda: type("Sub", (find_method("online impala"),), {"losses": Plain.losses}),
            "`Sub.losses` would do nothing",
        ),
        (lambda: changed(after_update=lambda self, _: setattr(self, "n", 1)), "such as `self._n`"),
        (lambda: changed(__annotations__={"gamma": float}), "gamma has no default"),
        (lambda: with_field("steps", 0), "steps must be"),
        (lambda: with_field("learning_rate", 0.0), "learning_rate must be greater than 0"),
        (
            lambda: changed(
                _best=None,
                after_update=lambda self, network: setattr(self, "_best", deepcopy(network)),
                agent=lambda self, network: self._best or network,
            ),
            "could not be loaded after training.*`self._best` holds an object",
        ),
        (lambda: with_terms(lambda q: q.mean()), "must return a dict of `Term"),
        (lambda: with_terms(lambda q: {"q": q.mean()}), "term 'q' of `losses` must be a `Term"),
        (lambda: with_terms(lambda q: {"q": Term(q, 8)}), r"'q'.* mean of shape \[8, 6\]"),
        (lambda: with_terms(lambda q: {"q": Term(q.mean(), None)}), "number as its size"),
        (lambda: with_terms(lambda q: {"q": Term(q.mean().detach(), 8)}), "has a gradient"),
        (lambda: with_terms(lambda q: {"step": Term(q.mean(), 8)}), "cannot be named 'step'"),
        (
            lambda: changed(calibrate=lambda self, net, _: net.register_buffer("x", torch.ones(1))),
            "could not be loaded after training",
        ),
        (
            lambda: changed(
                calibrate=lambda self, *_: setattr(self, "_choose", lambda frame: 0),
                agent=lambda self, network: lambda frame: self._choose(frame),
            ),
            "could not be loaded after training.*_choose",
        ),
    ],
)
def test_a_wrong_hook_or_term_is_named_and_leaves_nothing(short_games, tmp_path, make, message):
    with pytest.raises(PongError, match=message):
        fit(make(), short_games, out=tmp_path / "run")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": None}, "steps must be a valid integer"),
        ({"clip": True}, "clip must be a number"),
        ({"network": nn.Linear(1, 1)}, "does not use its argument `own`"),
    ],
)
def test_an_argument_that_would_be_replaced_is_refused(short_games, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        fit(Plain, short_games, out=tmp_path, **options)


def test_none_a_rate_of_zero_and_the_loaders_choices_take_effect(short_games, tmp_path):
    seen = []

    class Chosen(Plain):
        lr: float = 1.0

        def loader(self):
            return partial(super().loader(), seed=5)

        def calibrate(self, network, batches):
            seen.extend([self.clip, self.lr, batches[0], deepcopy(network)])

        def optimiser(self, network):
            groups = [{"params": [network.weight], "lr": 0.0}, {"params": [network.bias]}]
            return torch.optim.SGD(groups, self.lr)

    fit(Chosen, short_games, out=tmp_path, clip=None, lr=0.5)
    clip, lr, batch, before = seen
    assert (clip, lr) == (None, 0.5)
    wanted = next(iter(make_transitions(short_games, batch_size=8, seed=5)))
    assert batch.observations.equal(wanted.observations)
    after = load_network(tmp_path, method=Chosen)  # Its setting `limit` is infinite.
    assert after.weight.equal(before.weight) and not after.bias.equal(before.bias)


def test_the_command_line_takes_none_and_refuses_a_flag_without_a_value():
    given = parse_settings("impala", ["--games", "none", "--core", "none", "--no-spread"])
    assert given == {"games": None, "core": "none", "spread": False}
    assert parse_values("bc", "temperature", "None,1,x") == [None, 1, "x"]
    with pytest.raises(UsageError, match="--init needs a value"):
        parse_settings("bc", ["--init", "--tuned"])


def test_a_task_is_refused_to_a_method_that_reads_other_games(small_tasks, tmp_path):
    def batches(self, training):
        return make_transitions(small_tasks, task="replay", batch_size=8)

    with pytest.raises(UsageError, match="not one of the training games of the task medium"):
        fit(changed(batches=batches), small_tasks, task="medium", out=tmp_path / "run")
    assert list(tmp_path.iterdir()) == []


def test_on_a_task_a_hook_can_load_only_its_games(small_tasks, tmp_path):
    def train(**data):
        kind = changed(calibrate=lambda *_: pong_mcts.load(small_tasks, **data))
        return fit(kind, small_tasks, task="medium", out=tmp_path)

    for config in ("light", "episodes"):
        with pytest.raises(UsageError, match="not one of the training games"):
            train(config=config)
    assert train(task="medium")["task"] == "medium"


@pytest.fixture
def validated(small_tasks):
    """The arguments of `fit` for a task that has validation games."""
    first, second = (task := pong_mcts.TASKS["medium"]).logs["medium"]
    vars(task).update(logs={"medium": [first]}, validation_logs={"medium": [second]})
    return {"source": small_tasks, "task": "medium"}


def test_validation_may_need_gradients_and_its_errors_come_first(validated, tmp_path):
    def penalty(self, network, batch, step):
        q = network(batch.observations).square().mean()
        return {"x": Term(torch.autograd.grad(q, network.bias, create_graph=True)[0].norm(), 8)}

    assert fit(changed(losses=penalty), out=tmp_path / "a", **validated)["validation_losses"]["x"]
    with pytest.raises(KeyError) as error:
        fit(
            changed(prepare=lambda _, net, batch: {True: batch}[net.training]),
            out=tmp_path / "b",
            **validated,
        )
    assert "`validation_batches`" in error.value.__notes__[0] and not (tmp_path / "b").exists()


class Remembering(Plain):
    """Its loss and its agent depend on what it keeps beside the network."""

    _mean: float = 0.0
    _recent: deque = PrivateAttr(default_factory=lambda: deque(maxlen=2))
    _password: str = "secret"
    _rng = PrivateAttr(default_factory=lambda: np.random.default_rng(0))
    _seen = PrivateAttr(default_factory=lambda: SimpleNamespace(count=0, token="secret"))

    def network(self, own):
        self._average = deepcopy(network := Rows())
        return network

    def losses(self, network, batch, step):
        nll = super().losses(network, batch, step)["nll"].mean
        self._seen.count += 1
        self._recent.append(nll.item() + self._rng.random() / self._seen.count)
        self._mean = 0.5 * (self._mean + sum(self._recent))
        return {"nll": Term((nll - self._mean) ** 2, 8)}

    def after_update(self, network):
        self._average.bias.data.lerp_(network.bias.data * self._mean, 0.5)

    def agent(self, network):
        return self._average


def test_a_methods_state_is_not_validated_away_and_is_resumed_and_loaded(
    validated, tmp_path, monkeypatch
):
    monkeypatch.setattr("pong_mcts.train.method._SAVE_EVERY", 1)
    live = []
    monkeypatch.setattr(Remembering, "rate", lambda self, step: live.append(self) or 0.01)
    fit(Remembering, out=tmp_path / "plain", **validated)
    assert load_agent(tmp_path / "plain", method=Remembering).network.bias.equal(
        live[0]._average.bias
    )
    watched = {"eval_every": 1, "eval_episodes": 1, "eval_max_steps": 2, **validated}
    with pytest.raises(KeyboardInterrupt):
        fit(Remembering, out=tmp_path / "run", callback=stop_at(2), **watched)
    fit(Remembering, out=tmp_path / "run", resume=True, **watched)
    plain, resumed = (
        (tmp_path / run / "model.safetensors").read_bytes() for run in ("plain", "run")
    )
    assert plain == resumed and b"secret" not in plain


class Moments:
    __slots__ = ("count", "mean")

    def __init__(self):
        self.count, self.mean = 0, torch.zeros(())


class Normaliser:
    def __init__(self):
        self.moments, self.squash = {"loss": [Moments()]}, torch.tanh

    def __call__(self, loss):
        (moments,) = self.moments["loss"]
        moments.count += 1
        moments.mean = moments.mean.lerp(self.squash(loss.detach()), 1 / moments.count)
        return loss / moments.mean


Stored = namedtuple("Stored", "batch step")


class Nested(Plain):
    """It keeps objects within objects, weights with their optimiser, and objects made on need."""

    counts: list[int] = Field([0])
    _normaliser = PrivateAttr(default_factory=Normaliser)
    _buffer: list = PrivateAttr(default_factory=list)
    _target = None
    _is_odd = False

    def network(self, own):
        self._log_alpha = nn.Parameter(torch.zeros(()))
        self._dual = torch.optim.Adam([self._log_alpha], 0.1)
        return Rows()

    @cached_property
    def noise(self):
        return np.random.RandomState(0)

    def losses(self, network, batch, step):
        self._buffer.append(Stored(batch, step))
        self._is_odd = not self._is_odd
        self.counts[0] += 1
        if self._target is None:
            self._target = deepcopy(network).requires_grad_(False)
        past = self._buffer[step // 2]
        loss = self._normaliser(super().losses(network, past.batch, step)["nll"].mean)
        loss = (
            loss
            + (network.bias - self._target.bias).square().sum() * self.noise.rand() * self.counts[0]
        )
        self._dual.zero_grad()
        (self._log_alpha * loss.item()).backward()
        self._dual.step()
        return {"x": Term(loss, 8, self._log_alpha.exp().item() + past.step + self._is_odd)}


def test_objects_within_objects_and_those_made_on_need_are_resumed(
    short_games, tmp_path, monkeypatch
):
    monkeypatch.setattr("pong_mcts.train.method._SAVE_EVERY", 1)
    train = partial(fit, Nested, short_games, steps=8)
    train(out=tmp_path / "whole")
    for last in (1, 4):
        with pytest.raises(KeyboardInterrupt):
            train(out=tmp_path / "run", callback=stop_at(last), resume=True)
    train(out=tmp_path / "run", resume=True)
    whole, resumed = (load_network(tmp_path / run, method=Nested) for run in ("whole", "run"))
    assert whole.weight.equal(resumed.weight)


@pytest.mark.filterwarnings("ignore:Field name")
def test_a_setting_may_have_the_name_of_a_hook_that_is_seldom_written(validated, tmp_path):
    class Named(Plain):
        optimiser: str = "adam"
        agent: str = "mine"
        batches: int = 2
        save_interval: int = 0
        steps_per_batch: int = 7
        validation_batches: int = 3
        stored: int = 1
        lambda_: float = Field(0.9, alias="lambda")

    class Child(Named):
        pass

    results = fit(Child, out=tmp_path, batches=5, stored=2, **{"lambda": 0.5}, **validated)
    assert results["steps"] == 4 and results["validation_losses"]
    settings = Run.open(tmp_path).identity.settings
    assert [settings[name] for name in ("optimiser", "batches", "lambda_")] == ["adam", 5, 0.5]
    assert load_agent(tmp_path, method=Child).temperature == 0


def test_a_network_from_outside_the_hook_resumes_whole_and_is_no_benchmarks(small_tasks, tmp_path):
    networks = [network := Rows(), deepcopy(network)]
    first, second = (changed(network=lambda self, own, one=one: one) for one in networks)
    fit(first, small_tasks, out=tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        fit(second, small_tasks, out=tmp_path / "run", callback=stop_at(2))
    fit(second, small_tasks, out=tmp_path / "run", resume=True)
    assert_same_weights(tmp_path / "run", tmp_path / "whole")
    with pytest.raises(UsageError, match="gives the same weights each time"):
        pong_mcts.run_benchmark(first, "medium", out=tmp_path / "b", source=small_tasks, workers=1)


def test_an_unfinished_run_of_format_2_goes_on_sampling(short_games, tmp_path):
    kind = changed(agent=lambda self, network: Plain.agent(self, network))
    with pytest.raises(KeyboardInterrupt):
        fit(kind, short_games, out=tmp_path, callback=stop_at(1))
    Run.open(tmp_path).update(format_version=2, code=None)
    fit(kind, short_games, out=tmp_path, resume=True)
    assert load_agent(tmp_path, method=kind).temperature == 0.25


def test_a_users_network_that_was_stopped_early_resumes_from_its_first_weights(
    short_games, tmp_path
):
    train = partial(fit, "bc", short_games, steps=3, batch=8)
    train(out=tmp_path / "whole", network=deepcopy(network := Rows()))
    with pytest.raises(KeyboardInterrupt):
        train(out=tmp_path / "run", network=network, callback=stop_at(2))
    Run.open(tmp_path / "run").update(seconds=100)
    curve = tmp_path / "run/curve.json"
    assert [point["step"] for point in json.loads(curve.read_text())] == [1, 2]
    curve.write_text("[{")
    with pytest.raises(CheckpointError, match=r"curve\.json is damaged"):
        train(out=tmp_path / "run", network=network, resume=True)
    curve.unlink()
    assert train(out=tmp_path / "run", network=network, resume=True)["seconds"] >= 100
    assert_same_weights(tmp_path / "run", tmp_path / "whole")


def test_runs_in_threads_get_their_own_seeds(short_games, tmp_path):
    noisy = with_terms(lambda q: {"x": Term((q - torch.rand(6)).square().mean(), 8)})

    def train(out, seed):
        fit(noisy, short_games, out=tmp_path / out, seed=seed, steps=20)

    train("alone", 1)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(train, "abc", range(3)))
    assert_same_weights(tmp_path / "b", tmp_path / "alone")


def test_weights_that_the_last_update_ruins_do_not_finish_the_run(short_games, tmp_path):
    ruining = changed(after_update=lambda self, network: network.bias.data.fill_(math.nan))
    with pytest.raises(TrainingError, match="step 1: some of bias is NaN"):
        fit(ruining, short_games, out=tmp_path, steps=1)
    assert not (tmp_path / "model.safetensors").exists()


def test_nor_do_ruined_weights_on_the_method(short_games, tmp_path):
    class Ruining(Remembering):
        def after_update(self, network):
            self._average.bias.data.fill_(math.nan)

    with pytest.raises(TrainingError, match=r"some of _average\.bias is NaN"):
        fit(Ruining, short_games, out=tmp_path, steps=1)


def test_a_benchmark_goes_on_with_a_setting_that_its_method_adapts(small_tasks, tmp_path):
    halving = changed(adapted=lambda self, _: self.model_copy(update={"clip": self.clip / 2}))
    small = {"source": small_tasks, "episodes": 1, "max_steps": 2, "workers": 1}
    run = partial(pong_mcts.run_benchmark, halving, "medium", out=tmp_path, **small)
    run(1, clip=4)
    (row,) = run(2, clip=4).methods.values()
    assert row.cells["medium"].seeds == 2
    with pytest.raises(UsageError, match="was made with clip=4"):
        run(2, clip=2)


def test_the_default_agent_is_greedy_unless_it_samples_or_its_file_is_old(short_games, tmp_path):
    def temperature(out, kind, **settings):
        fit(kind, short_games, out=tmp_path / out, steps=1, **settings)
        agents = (
            load_agent(tmp_path / out, **own) for own in ({"method": kind}, {"network": Rows()})
        )
        (found,) = {agent.temperature for agent in agents}
        return found

    assert temperature("q", Plain) == 0
    assert temperature("logits", changed(SAMPLES=True)) == 0.25
    assert temperature("set", Plain, temperature=2) == 2
    state, _ = read_tensors(tmp_path / "q/model.safetensors")
    header = {"format_version": 2, "kind": "custom policy", "own": "Rows", "method": "Plain"}
    write_tensors(tmp_path / "old.safetensors", state, header)
    assert load_agent(tmp_path / "old.safetensors", method=Plain).temperature == 0.25


def test_a_run_that_held_out_its_last_game_resumes_without_it(short_games, tmp_path, monkeypatch):
    games = open_games(rows := pong_mcts.load(short_games, "light", "train"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            "pong_mcts.run.fit.open_splits", lambda *_: (games.select(games.ids[:-1]), None)
        )
        fit(Plain, rows, out=tmp_path, callback=stop_at(1))
    Run.open(tmp_path).update(format_version=2, code=None)
    assert fit(Plain, rows, out=tmp_path, resume=True)["held_out_games"] == games.ids[-1:]


def test_a_run_does_not_hide_the_bundled_agent_of_its_name(short_games, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit("bc", short_games, out="medium", steps=1, batch=8)
    with pytest.raises(UsageError, match=r"names both.*write \./medium"):
        load_agent("medium")
    assert load_agent("./medium").temperature == 0.25


@pytest.mark.parametrize("name", [*METHODS, "online impala", "self-taught", "expert"])
def test_the_fields_read_from_the_source_are_the_methods(name):
    def described(kind):
        fields = {
            key: (field.annotation, field.default, field.description, field.exclude)
            for key, field in kind.model_fields.items()
        }
        return [*fields.items()], getattr(kind, "CONFIG", None)

    real = ExpertSettings if name == "expert" else find_method(name)
    assert described(declared_settings(name)) == described(real)


def test_help_and_refusals_need_no_torch():
    script = """if True:
        import sys
        from pong_mcts.cli.train import METHODS, command_of
        from pong_mcts.errors import UsageError
        for name in [*METHODS, "expert"]:
            try:
                command_of(name)(["--out", "x", "--steps", "0"], standalone_mode=False)
            except UsageError as error:
                print(error, "torch" in sys.modules)"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert lines == ["steps must be greater than or equal to 1, got 0. False"] * (len(METHODS) + 1)
