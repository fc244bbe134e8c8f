"""The hash of a user's code changes with every edit that could change a result, and no other."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from pong_mcts.run.code import code_of

MAIN = '''
"""A user's script."""
import argparse, collections, enum, functools, importlib, logging, random, sys, threading
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pydantic
import torch
from torch import nn

import helper
import pong_mcts
from helper import scaled

RATE, EPISODES = 0.1, 2
NAMES = {"a", "b", "c", "d"}
TABLE = {"lr": 0.5, "seeds": 3}
args = argparse.Namespace(depth=4, games=30)
WEIGHTS = np.array([1.0, 2.0]), torch.tensor([3.0]), np.random.default_rng(7)
LOSSES = {"l1": lambda x: abs(x), "l2": lambda x: x * x}
HERE = Path(__file__).parent / "data"
LOG, LOCK, STREAM, history = logging.getLogger("mine"), threading.Lock(), sys.stderr, []
Pair = collections.namedtuple("Pair", "low high")
RANGE = Pair(0, 9)


class Kind(enum.Enum):
    SOFT = "soft"


class Sizes:
    WIDTH = 16
    SHOWN = 100


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(Sizes.WIDTH, 6)

    @torch.no_grad()
    def act(self, x):
        return self.head(x).relu()

    @property
    def gain(self):
        return 11


class Base(pong_mcts.Method):
    alpha: float = 0.3
    layers: list[int] = pydantic.Field(default_factory=lambda: [32])

    def network(self, own):
        return Net()


class Mine(Base):
    def losses(self, network, batch, step):
        return {"loss": pong_mcts.Term(-scaled(batch), 1)}


@functools.lru_cache
def cached(task):
    return task + "cached"


def countdown(n):
    return n and countdown(n - 1)


def unrelated():
    return "unused"


def train(task, seed, updates=5, *, clip=1.5):
    """Trains."""
    import lazy
    from package.inner import deep
    from package import other as renamed

    history.append(seed)  # A comment.
    try:
        total = sum([RATE, TABLE["lr"], args.depth, helper.offset(), lazy.LATE, deep()])
    except KeyError:
        pass
    LOG.info("%s", (NAMES, WEIGHTS, LOSSES, HERE, LOCK, STREAM, RANGE, Kind.SOFT, renamed.VALUE))
    importlib.import_module("plugin")
    return Mine, cached(task), countdown(seed), dict(size=total), task in {"x", "y", "z"}


@dataclass
class Trainer:
    lr: float
    tags: set = field(default_factory=lambda: {"p", "q", "r"})

    def __call__(self, task, seed):
        return train(task, seed)


class Slotted:
    __slots__ = ("momentum",)

    def __init__(self, momentum):
        self.momentum = momentum

    def run(self, task, seed, **options):
        return self.momentum


def enclosed(decay, inner):
    return lambda task, seed: [inner(task, seed) * decay for _ in range(2)]


torch.manual_seed(0)
method = functools.partial(
    Slotted(0.9).run,
    inner=enclosed(0.99, Trainer(0.01)),
    start=nn.Sequential(nn.Dropout(0.25), Net())
)
'''
FILES = {
    "own_script.py": MAIN,
    "helper.py": "FACTOR = 2\ndef scaled(x):\n    return FACTOR * x\n"
    "def offset():\n    return 40\ndef spare():\n    return 41\n",
    "lazy.py": "LATE = 50\nIDLE = 51\n",
    "plugin.py": "ANYTHING = 60\n",
    "package/__init__.py": "",
    "package/inner.py": "def deep():\n    from . import other\n    return 70 + other.MORE\n",
    "package/other.py": "VALUE = 80\nMORE = 81\n",
}
MODULES = "own_script", "helper", "lazy", "plugin", "package", "package.inner", "package.other"


def write(folder, old="", new=""):
    assert not old or sum(text.count(old) for text in FILES.values()) == 1
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace(old, new) if old else text)
    return folder


def hashed(folder, old="", new=""):
    """The code of the script's `method`, imported afresh after an edit."""
    with pytest.MonkeyPatch.context() as patch, torch.random.fork_rng():
        patch.syspath_prepend(write(folder, old, new))
        try:
            return code_of(importlib.import_module("own_script").method)
        finally:
            for name in MODULES:
                sys.modules.pop(name, None)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return hashed(tmp_path_factory.mktemp("original"))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("-scaled(batch)", "scaled(batch)"),
        ("alpha: float = 0.3", "alpha: float = 0.4"),
        ("[32]", "[64]"),
        ("return Net()", "return Net().double()"),
        (".relu()", ".tanh()"),
        ("return 11", "return 12"),
        ("WIDTH = 16", "WIDTH = 17"),
        ("0.1, 2", "0.2, 2"),
        ('"c", "d"', '"c", "e"'),
        ('"lr": 0.5', '"lr": 0.6'),
        ("depth=4", "depth=5"),
        ("[1.0, 2.0]", "[1.0, 2.5]"),
        ("[3.0]", "[3.5]"),
        ("default_rng(7)", "default_rng(8)"),
        ('"l1": lambda x: abs(x), "l2"', '"l2": lambda x: abs(x), "l1"'),
        ('"data"', '"other data"'),
        ("Pair(0, 9)", "Pair(0, 8)"),
        ('"soft"', '"softer"'),
        ('"cached"', '"kept"'),
        ("n - 1", "n - 2"),
        ("updates=5", "updates=6"),
        ("clip=1.5", "clip=2.5"),
        ("except KeyError", "except IndexError"),
        ("size=total", "length=total"),
        ('"y", "z"', '"y", "w"'),
        ("Trainer(0.01)", "Trainer(0.02)"),
        ('"q", "r"', '"q", "s"'),
        ("Slotted(0.9)", "Slotted(0.8)"),
        ("enclosed(0.99", "enclosed(0.98"),
        ("Dropout(0.25)", "Dropout(0.5)"),
        ("nn.Dropout(0.25), Net()", "Net(), nn.Dropout(0.25)"),
        ("manual_seed(0)", "manual_seed(1)"),
        ("import numpy as np", "import numpy as np; from math import fsum as sum"),
        ("FACTOR = 2", "FACTOR = 2.0"),
        ("return 40", "return 42"),
        ("LATE = 50", "LATE = 52"),
        ("ANYTHING = 60", "ANYTHING = 61"),
        ("return 70", "return 71"),
        ("VALUE = 80", "VALUE = 82"),
        ("MORE = 81", "MORE = 83"),
    ],
)
def test_an_edit_is_found(original, tmp_path, old, new):
    assert original.changed(hashed(tmp_path, old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("  # A comment.", "\n\n    # Another comment.\n"),
        ('    """Trains."""\n', ""),
        ('"""Trains."""', '"""Trains well."""'),
        ("class Mine(Base):", 'class Mine(Base):\n    """Mine."""\n'),
        ("sum([RATE, ", "sum(\n[\nRATE,\n"),
        ("0.1, 2", "0.1, 5"),
        ('"seeds": 3', '"seeds": 5'),
        ("games=30", "games=60"),
        ("SHOWN = 100", "SHOWN = 200"),
        ('"unused"', '"still unused"'),
        ("sys.stderr, []", "sys.stderr, [1, 2]"),
        ("import helper\n", "import json\nimport helper\nprint(json.dumps(1))\n"),
        ("return 41", "return 43"),
        ("IDLE = 51", "IDLE = 53"),
    ],
)
def test_what_cannot_change_a_result_is_no_edit(original, tmp_path, old, new):
    assert original.hashes == hashed(tmp_path, old, new).hashes


def test_the_change_is_named(original, tmp_path):
    assert original.changed(hashed(tmp_path, "return 40", "return 42")) == ["helper.offset"]


@pytest.mark.slow
def test_a_script_in_another_process_with_another_hash_seed_has_the_same_hash(original, tmp_path):
    script = write(tmp_path) / "own_script.py"
    script.write_text(f"{MAIN}\nfrom pong_mcts.run.code import code_of\nprint(code_of(method).key)")
    environment = os.environ | {"PYTHONHASHSEED": "1234"}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.stdout.strip() == original.key, done.stderr


def notebook(*cells, names=None):
    """The names that the cells define. Like a notebook's, their code has no file."""
    names = {"__name__": "__main__"} if names is None else names
    for cell in cells:
        exec(cell, names)
    return names


@pytest.mark.parametrize(
    "cell",
    [
        "class Net:\n    size = {}\nmethod = lambda: Net",
        "import pong_mcts\nmethod = type('M', (pong_mcts.Method,), dict(ROUND={}))",
        "import xml.dom.minidom as x\ncycle = x.parseString('<a>{}</a>')\nmethod = lambda: cycle",
        "def first():\n    return {}\nmethod = lambda name='first': globals()[name]()",
        "import collections as c\ntable = c.defaultdict(lambda: {})\nmethod = lambda: table[0]",
        "import functools\nmethod = functools.singledispatch(lambda x: 0)\n"
        "method.register(int, lambda x: {})",
        "def make(rate):\n    def train():\n        class Mine:\n            lr = rate\n"
        "    return train\nmethod = make({})",
        "import pydantic\nclass Mine(pydantic.BaseModel):\n    _rate: int = 0\n"
        "mine = Mine()\nmine._rate = {}\nmethod = lambda: mine",
        "options = dict(a={})\nmethod = lambda: options.get('a')",
    ],
)
def test_code_without_a_module_is_hashed(cell):
    one, same, other = (code_of(notebook(cell.format(n), names={})["method"]) for n in (1, 1, 2))
    assert one.hashes == same.hashes and one.changed(other)


STATEFUL = """
import random, torch
runs, cache, loader, rng = 0, {}, None, random.Random(0)
config = {"lr": 0.1, "warmup": 5}

class Trainer:
    def __init__(self, rate):
        self.rate, self.calls, self.network = rate, [], torch.nn.Linear(1, 1)
        torch.nn.init.zeros_(self.network.weight), torch.nn.init.zeros_(self.network.bias)

    def __call__(self, task, seed):
        global runs, loader
        runs, loader = runs + 1, loader or [task]
        cache[task] = cache.get(task, 0) + rng.random()
        config.update(seed=seed, warmup=config["warmup"] - 1)
        self.calls.append(len(self.calls))
        self.rate *= 0.5
        self.network.weight.data += 1
        Trainer.last = seed

trainer = Trainer(0.4)
"""


def after_two_runs():
    names = notebook(STATEFUL)
    first = code_of(names["trainer"])
    for seed in range(2):
        with code_of(names["trainer"]).running():
            names["trainer"]("replay", seed)
    return names, first


def test_what_the_code_changes_while_it_runs_is_no_edit():
    names, first = after_two_runs()
    assert (names["runs"], names["trainer"].rate) == (2, 0.1)
    assert code_of(names["trainer"]).hashes == first.hashes
    assert code_of(notebook(STATEFUL)["trainer"]).hashes == first.hashes


@pytest.mark.parametrize(
    "cell",
    [
        "config['lr'] = 0.2",
        "config['warmup'] = 50",
        "trainer.rate = 0.3",
        "trainer = Trainer(0.1)",  # The rate to which the first trainer's has decayed.
        "trainer.network.weight.data += 1",
        "rng.seed(1)",
    ],
)
def test_what_the_user_changes_in_that_state_is_an_edit(cell):
    names, first = after_two_runs()
    assert first.changed(code_of(notebook(cell, names=names)["trainer"]))


def test_a_weights_file_that_the_code_reads_counts_and_one_that_it_writes_does_not(
    tmp_path, monkeypatch
):
    def train(task, seed):
        shutil.copy("start.pt", "last.pt")

    monkeypatch.chdir(tmp_path)
    Path("start.pt").write_text("a")
    Path("last.pt").write_text("old")
    os.utime("last.pt", (0, 0))
    with (first := code_of(train)).running():
        train("replay", 0)
    assert first.changed(code_of(train)) == []
    Path("start.pt").write_text("b")
    assert first.changed(code_of(train)) == ["the file start.pt"]


def test_a_config_file_that_the_code_reads_counts(tmp_path, monkeypatch):
    def train(task, seed):
        return Path("config.yaml").read_text()

    monkeypatch.chdir(tmp_path)
    Path("config.yaml").write_text("lr: 1")
    first = code_of(train)
    Path("config.yaml").write_text("lr: 2")
    assert first.changed(code_of(train)) == ["the file config.yaml"]


def test_a_network_that_is_passed_to_fit_counts_without_its_weights():
    hooked = torch.nn.utils.spectral_norm

    def network(dropout):
        return torch.nn.Sequential(
            hooked(torch.nn.Linear(2, 2)), torch.nn.GRU(2, 2), torch.nn.Dropout(dropout)
        )

    first = code_of("bc", network(0.1))
    assert not first.changed(code_of("bc", network(0.1).eval()))
    assert first.changed(code_of("bc", network(0.2))) and code_of("bc").hashes == {}
