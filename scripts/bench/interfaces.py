"""The CPU time of every public function and command, beside its floor.

    python scripts/bench/interfaces.py --out results/speed.json
    python scripts/bench/interfaces.py --only "update *" --against OTHER_CHECKOUT --rounds 3

Each function is timed on a small and a large input, after a first call that imports and compiles.
A command is a function plus start-up, so it is timed on the small input alone. Child processes
count, and everything has one thread. A floor is what the same work must cost at least: stepping the
bare emulator, copying its frames in memory, or importing torch.

It needs Linux, and takes a few minutes once the cache holds the task `expert-small`.
"""

import json
import os
import platform
import resource
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Annotated, Any, NamedTuple
from unittest.mock import patch

import typer

ROOT = Path(__file__).resolve().parents[2]
SEED, TASK = 8191, "expert-small"
SMALL, LARGE = 250, 4_000  # The rows of the two datasets.
LEAST_SECONDS = 0.1  # Quicker work is repeated.
EMULATOR, COPY, TORCH = "emulator", "memory copy", "import of torch"

# These are imported only where the rows are measured, from the checkout that is being measured.
p: Any
np: Any
torch: Any
Work = Callable[[], object]


class Row(NamedTuple):
    """`prepare(size)` makes the input, and returns the work to time."""

    prepare: Callable[[int], Work]
    sizes: tuple[int, ...]
    unit: str
    floor: str | None


class Seconds(float):
    """What work returns if only a part of it counts, and it has timed that part itself."""


ROWS: dict[str, Row] = {}


def row(name: str, unit: str, floor: str | None, *sizes: int) -> Callable[[Any], Any]:
    return lambda prepare: ROWS.setdefault(name, Row(prepare, sizes or (SMALL, LARGE), unit, floor))


def cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


# Inputs. Each is made once, in the working folder.


def fresh(suffix: str = "") -> str:
    return f"out/{uuid.uuid4().hex}{suffix}"


def made(name: str, make: Callable[[str], object]) -> str:
    if not os.path.exists(name):
        make(name)
    return name


def collect(out: str, rows: int, **options: Any) -> object:
    """Games that are in no release, of 250 or 1,000 steps."""
    steps = min(rows, 1_000)
    return p.collect(out, rows // steps, max_steps=steps, seed=SEED, workers=1, **options)


def data(rows: int) -> str:
    return made(f"data-{rows}", partial(collect, rows=rows, simulations=8))


def exported(rows: int) -> str:
    return made(f"data-{rows}.safetensors", partial(p.export, data(rows)))


def clone() -> str:
    return made("clone", lambda out: p.fit("bc", task=TASK, out=out, steps=5))


def benchmark(out: str, seeds: int) -> object:
    return p.run_benchmark("bc", TASK, seeds, out=out, steps=5, episodes=1, max_steps=50, workers=1)


def scores(seeds: int) -> str:
    return made(f"scores-{seeds}", partial(benchmark, seeds=seeds))


def batch_of(rows: int) -> Any:
    return next(iter(p.make_loader(data(LARGE), batch_size=rows // 10, window=10)))


def with_empty_cache(work: Work) -> object:
    with patch.dict(os.environ, PONG_MCTS_CACHE=os.path.abspath(fresh())):
        return work()


def epoch(batches: Iterable[Any], rows: int = 0) -> Work:
    """One pass. A frame store of `rows` is first read until its decoder has been compiled."""

    def read() -> object:
        return [len(batch.observations.contiguous()) for batch in batches]

    for _ in range(rows and 55_000 // rows):
        read()
    return read


@contextmanager
def started(*words: object) -> Iterator[None]:
    with subprocess.Popen([*map(str, words)], stdout=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.terminate()


SERVERS = ExitStack()  # They run until their row ends.


def mongodb() -> str:
    """The URL of a new server on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.makedirs(folder := fresh())
    options = ["--bind_ip", "127.0.0.1", "--nounixsocket", "--wiredTigerCacheSizeGB", "0.25"]
    SERVERS.enter_context(started("mongod", *options, "--port", port, "--dbpath", folder))
    return f"mongodb://127.0.0.1:{port}/bench"


# Loading.


@row("load", "rows", COPY)
def _(rows: int) -> Work:
    folder, config = data(rows), import_module("datasets.config")

    def first_load() -> object:
        with patch.object(config, "HF_DATASETS_CACHE", Path(fresh()).absolute()):
            return p.load(folder)

    return first_load


@row("make_loader, first call", "rows", COPY)
def _(rows: int) -> Work:
    make = partial(p.make_loader, data(rows), batch_size=32, window=32, build_workers=1)
    return partial(with_empty_cache, make)


@row("make_loader", "rows", COPY)
def _(rows: int) -> Work:
    return epoch(p.make_loader(data(rows), batch_size=32, window=32), rows)


@row("make_transitions", "rows", COPY)
def _(rows: int) -> Work:
    return epoch(p.make_transitions(data(rows), batch_size=256), rows)


@row("windows", "rows", COPY)
def _(rows: int) -> Work:
    sequences = p.windows(p.load(data(rows), "light"), 32)
    loader = torch.utils.data.DataLoader(sequences, 16, True, collate_fn=p.collate_sequences)
    return epoch(loader, rows)


@row("collate_sequences", "rows", COPY, 100, 1_000)
def _(rows: int) -> Work:
    table = p.load(data(LARGE), "light")
    return lambda: p.collate_sequences([table[first : first + 25] for first in range(0, rows, 25)])


@row("collate_steps", "rows", COPY, 100, 1_000)
def _(rows: int) -> Work:
    table = p.load(data(LARGE), "light").select(range(rows))
    return epoch(torch.utils.data.DataLoader(table, 100, True, collate_fn=p.collate_steps))


@row("RecordData.from_batch", "rows", COPY, 100, 1_000)
def _(rows: int) -> Work:
    return partial(p.RecordData.from_batch, batch_of(rows))


@row("collate_records", "rows", COPY, 100, 1_000)
def _(rows: int) -> Work:
    return partial(p.collate_records, p.RecordData.from_batch(batch_of(rows)))


@row("RecordQueue", "rows", COPY, 1_000)
def _(rows: int) -> Work:
    queue = SERVERS.enter_context(p.RecordQueue(mongodb()))
    given = p.RecordData.from_batch(batch_of(rows))

    def pass_through() -> None:
        queue.put(given)
        for _ in given:
            queue.acknowledge(queue.claim())

    return pass_through


# Playing and searching.


@row("make_env", "steps", EMULATOR, 100, 800)
def _(steps: int) -> Work:
    env = p.make_env()
    return lambda: [env.reset(seed=SEED), *(env.step(step % 6) for step in range(steps))]


def evaluate(agent: Any, steps: int) -> Work:
    """One game of 250 steps, or several side by side."""
    return partial(p.evaluate, agent, steps // 250, "sticky", SEED, max_steps=250)


row("evaluate, a policy", "steps", EMULATOR, 250, 2_500)(partial(evaluate, "policy-07"))
row("evaluate, a function", "steps", EMULATOR, 250, 1_000)(partial(evaluate, lambda frame: 0))
row("evaluate, the expert", "steps", EMULATOR, 250, 1_500)(partial(evaluate, "expert"))
row("load_agent", "runs", None, 1)(lambda _: partial(p.load_agent, clone()))
row("load_network", "runs", None, 1)(lambda _: partial(p.load_network, clone()))


@row("true_action_values", "steps", EMULATOR, 360, 2_880)
def _(steps: int) -> Work:
    """Rollouts of 30 steps for each of the six actions."""
    options = {"rollouts": steps // (6 * 30), "max_steps": 30, "workers": 1}
    return partial(p.true_action_values, data(SMALL), 0, 20, "policy-07", **options)


@row("label", "rows", EMULATOR, 100, 1_000)
def _(rows: int) -> Work:
    return partial(p.label, data(LARGE), rows=range(rows))


@row("search_tree", "rows", EMULATOR, 50, 500)
def _(rows: int) -> Work:
    return partial(p.search_tree, data(LARGE), 0, [*range(rows)], 50)


@row("search_trees", "rows", EMULATOR, 100, 1_000)
def _(rows: int) -> Work:
    search = partial(p.search_trees, data(LARGE), rows=range(rows), simulations=50, workers=1)
    return partial(with_empty_cache, search)


@row("view", "steps", EMULATOR, 250, 1_000)
def _(steps: int) -> Work:
    folder = data(SMALL if steps == SMALL else LARGE)
    return lambda: p.view(folder, fresh(".html"))


@row("mcts", "roots", None, 1, 512)
def _(roots: int) -> Work:
    rng = np.random.default_rng(SEED)
    priors, values = rng.dirichlet(np.ones(18), 1_000), rng.normal(size=1_000)

    def step(states: Any, actions: Any) -> tuple[Any, ...]:
        new = (18 * states + actions + 1) % 1_000
        return values[new] / 10, np.full(len(new), 0.99), priors[new], values[new], new

    return partial(p.mcts, priors[:roots], values[:roots], np.arange(roots), step)


# Making datasets.


@row("build", "steps", EMULATOR, 1, 2)
def _(games: int) -> Work:
    return lambda: p.build(fresh(), episodes=games, configs=["default"], workers=1)


row("collect", "steps", EMULATOR, 250, 1_000)(lambda rows: lambda: collect(fresh(), rows))
row("verify", "steps", EMULATOR)(lambda rows: partial(p.verify, data(rows), workers=1))


@row("import_file", "rows", COPY)
def _(rows: int) -> Work:
    file = exported(rows)
    return lambda: p.import_file(file, fresh())


def export(format: str, rows: int) -> Work:
    folder, suffix = data(rows), ".safetensors" if format == "safetensors" else "-v0"
    return lambda: p.export(folder, fresh(suffix), format)


for _format in ("safetensors", "minari", "dqn-replay"):
    row(f"export {_format}", "rows", EMULATOR if _format == "dqn-replay" else COPY)(
        partial(export, _format)
    )


@row("publish", "steps", EMULATOR)
def _(rows: int) -> Work:
    return partial(p.publish, data(rows), "me/pong", dry_run=True, workers=1)


@row("push_policy", "runs", None, 1)
def _(_: int) -> Work:
    return partial(p.push_policy, clone(), "me/pong", dry_run=True)


# Training.


def updates(method: str, first: int, count: int, **options: Any) -> Seconds:
    """The mean time of `count` updates after the `first` of a run, with its loading and logging."""
    times = []

    def note(*_: object) -> None:
        times.append(cpu_seconds())
        if len(times) == first + count:
            raise InterruptedError

    with suppress(InterruptedError):
        p.fit(method, out=fresh(), seed=SEED, callback=note, **options)
    return Seconds((times[-1] - times[first - 1]) / count)


def update(method: str, first: int, count: int, batch: int) -> Work:
    return partial(updates, method, first, count, task=TASK, batch=batch)


for _method in ("bc", "filtered-bc", "pc", "impala", "bcq", "cql", "iql", "dt"):
    row(f"update {_method}", "samples", COPY, 64, 192)(partial(update, _method, 5, 20))
# These make their batches for a round of updates at a time, so whole rounds are timed.
row("update muzero", "samples", COPY, 256)(partial(update, "muzero", 25, 25))
row("update dyna", "samples", None, 2_048)(partial(update, "dyna", 8, 48))


@row("round of online impala's learner", "steps", None, 512)
def _(_: int) -> Work:
    """The actor's process is still running, so its time is not counted."""
    return partial(updates, "impala", 1, 2, online=True, num_envs=32, workers=1)


@row("round of self-taught", "steps", EMULATOR, 512)
def _(_: int) -> Work:
    """A quarter of a usual round."""
    return partial(updates, "expert", 1, 1, teacher="none", segment=32, updates=12)


@row("fit", "updates", None, 1, 30)
def _(steps: int) -> Work:
    return lambda: p.fit("bc", task=TASK, out=fresh(), steps=steps)


@row("run_benchmark", "runs", None, 1, 2)
def _(seeds: int) -> Work:
    return lambda: benchmark(fresh(), seeds)


@row("tune", "runs", None, 1, 2)
def _(trials: int) -> Work:
    options = {"steps": 5, "episodes": 1, "max_steps": 50, "workers": 1}
    return lambda: p.tune("bc", TASK, {"lr": [0.001, 0.002][:trials]}, out=fresh(), **options)


row("compare", "runs", None, 2)(lambda seeds: partial(p.compare, scores(seeds)))
row("compare, the baselines", "tables", None, 1)(lambda _: lambda: str(p.compare(baselines=True)))
row("load_rallies", "tasks", None, 1)(lambda _: partial(p.load_rallies, TASK))


@row("estimate", "agents", None, 1)
def _(_: int) -> Work:
    return partial(p.estimate, ["policy-07"], TASK, estimator="agreement")


@row("score_estimator", "tasks", None, 1)
def _(_: int) -> Work:
    """The estimator takes no time, so this is the time of loading and scoring."""
    return partial(p.score_estimator, lambda agents, _: {a: i for i, a in enumerate(agents)}, TASK)


# Building blocks.


def recurrent(kind: str, batch: int) -> Work:
    """The forward and the backward pass, over 64 steps."""
    core, inputs = p.get_lstm(kind, 256, 256), torch.randn(64, batch, 256)
    return lambda: core(inputs)[0].sum().backward()


for _kind in ("normal", "pytorch", "gru"):
    row(f"get_lstm {_kind}", "sequences", None, 1, 32)(partial(recurrent, _kind))


@row("sequence_mask", "sequences", None, 32, 4_096)
def _(batch: int) -> Work:
    return partial(p.sequence_mask, torch.randint(1, 64, (batch,)))


@row("vtrace", "sequences", None, 32, 4_096)
def _(batch: int) -> Work:
    return partial(p.vtrace, *torch.rand(4, 50, batch), torch.rand(batch))


@row("ImpalaLearner.update", "sequences", None, 32, 1_024)
def _(batch: int) -> Work:
    class Linear(torch.nn.Linear):
        def forward(self, observations: Any, *_: object) -> tuple[Any, Any]:
            outputs = super().forward(observations)
            return outputs[..., 1:], outputs[..., 0]

    actions, noise = torch.randint(6, (50, batch)), torch.rand(50, batch)
    rollouts = p.Rollouts(torch.rand(51, batch, 64), actions, -noise, noise, noise < 0.01)
    return partial(p.ImpalaLearner(Linear(64, 7)).update, rollouts)


# Commands. NEW stands for a new name, and the other capitals for the inputs below.

_SHORT = "--episodes 1 --max-steps 50 --workers 1"
COMMANDS = {
    "--help": "--help",
    "train --help": "train bc --help",
    "a refusal": "train bc missing --out NEW",
    "tasks": "tasks",
    "cache": "cache",
    "info": "info DATA",
    "build": "build NEW --episodes 1 --config light --workers 1",
    "collect": f"collect NEW {_SHORT}",
    "verify": "verify DATA --workers 1",
    "import": "import FILE NEW",
    "export": "export DATA NEW.safetensors",
    "publish": "publish DATA me/pong --dry-run --workers 1",
    "view": "view DATA --out NEW.html",
    "train": f"train bc --task {TASK} --out NEW --steps 5",
    "eval": f"eval RUN {_SHORT}",
    "push": "push RUN me/pong --dry-run",
    "benchmark": f"benchmark bc --task {TASK} --seeds 1 --out NEW --steps 5 {_SHORT}",
    "tune": f"tune bc --task {TASK} --over lr=0.001 --out NEW --steps 5 {_SHORT}",
    "compare": "compare SCORES",
    "rank": f"rank RUN --task {TASK} --estimator agreement",
    "act": "act --store STORE --steps 512 --workers 1",
    "quickstart": "quickstart --out NEW",
}
_PONG_MCTS = sys.executable, "-m", "pong_mcts"
# The same, but it leaves its peak memory in a file. `getrusage` would give its parent's.
_WATCHED = """
import atexit, shutil
atexit.register(shutil.copyfile, "/proc/self/status", "status")
import pong_mcts.__main__
"""


def learner() -> str:
    url, options = mongodb(), ["--online", "--workers", "0", "--out", fresh()]
    SERVERS.enter_context(started(*_PONG_MCTS, "train", "impala", "--store", url, *options))
    return url


INPUTS: dict[str, Callable[[], str]] = {
    "DATA": partial(data, SMALL),
    "FILE": partial(exported, SMALL),
    "RUN": clone,
    "SCORES": partial(scores, 2),
    "STORE": learner,
}


def command(line: str, _: int) -> Work:
    words = [INPUTS[word]() if word in INPUTS else word for word in line.split()]

    def run() -> Seconds:
        began, typed = cpu_seconds(), [word.replace("NEW", fresh()) for word in words]
        done = subprocess.run([sys.executable, "-c", _WATCHED, *typed], capture_output=True)
        if bool(done.returncode) != ("missing" in words):
            raise RuntimeError(done.stderr.decode())
        return Seconds(cpu_seconds() - began)

    return run


for _name, _line in COMMANDS.items():
    row(f"pong-mcts {_name}", "calls", TORCH, 1)(partial(command, _line))

ON_REQUEST = {"pong-mcts quickstart"}  # It takes minutes, and is made of other rows.
NEED_MONGODB = {"RecordQueue", "pong-mcts act"}


# Measuring.


def timed(work: Work, warm_up: bool = True) -> float:
    if warm_up and isinstance(own := work(), Seconds):
        return own
    began, calls = cpu_seconds(), 0
    while not calls or cpu_seconds() - began < LEAST_SECONDS:
        if isinstance(own := work(), Seconds):
            return own
        calls += 1
    return (cpu_seconds() - began) / calls


def floors() -> dict[str, float]:
    """The seconds of one step of the emulator, one copy of a frame, and one import."""
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    ale = ale_py.ALEInterface()
    ale.loadROM(str(import_module("ale_py.roms").get_rom_path("pong")))
    frames = np.ones((2, 1_024, 96, 96, 3), np.uint8)

    def play() -> None:
        ale.reset_game()
        for _ in range(4 * 700):  # Standing still loses the game soon after.
            ale.act(0)

    return {
        EMULATOR: timed(play) / 700,
        COPY: timed(partial(np.copyto, *frames)) / 1_024,
        TORCH: timed(partial(subprocess.check_call, [sys.executable, "-c", "import torch"]), False),
    }


def measure_row(name: str) -> dict[str, Any]:
    prepare, sizes, unit, floor = ROWS[name]
    with SERVERS:
        works = [*map(prepare, sizes)]
        Path("/proc/self/clear_refs").write_text("5")  # The peak memory so far is forgotten.
        seconds = [timed(work, warm_up=work is works[0]) for work in works]
    status = Path("status" if floor == TORCH else "/proc/self/status").read_text()
    peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    if name == "build":
        lengths = [len(log) for log in p.TASKS[TASK].logs["default"]]
        sizes = tuple(sum(lengths[:games]) for games in sizes)
    return {"unit": unit, "floor": floor, "sizes": sizes, "seconds": seconds, "peak_mb": peak}


def measure(names: list[str], result_file: str) -> None:
    """Measure each row in a forked process of its own, which saves importing everything again."""
    global p, np, torch
    p, np, torch = map(import_module, ("pong_mcts", "numpy", "torch"))
    for name in p.__all__:
        getattr(p, name)
    result: dict[str, Any] = {"version": p.__version__, "floors": floors(), "rows": {}}
    for name in names:
        with ProcessPoolExecutor(1, get_context("fork")) as process:
            try:
                result["rows"][name] = found = process.submit(measure_row, name).result()
                print(name, *map(duration, found["seconds"]), sep="  ", flush=True)
            except Exception:  # The other rows are still worth having.
                print(f"{name} failed.", traceback.format_exc(), sep="\n", flush=True)
        shutil.rmtree("out", ignore_errors=True)
    Path(result_file).write_text(json.dumps(result))


def measure_in(checkout: Path, folder: Path, names: list[str]) -> dict[str, Any]:
    folder.mkdir(exist_ok=True)
    env = {"PYTHONPATH": os.pathsep.join(map(str, [checkout.resolve(), ROOT / "scripts/bench"]))}
    env |= {"OMP_NUM_THREADS": "1", "HF_HOME": f"{folder}/hf", "TQDM_DISABLE": "1"}
    code = f"import interfaces; interfaces.measure({names}, 'result.json')"
    with open(folder / "stderr", "w+") as errors:
        words = [sys.executable, "-c", code]
        if subprocess.call(words, cwd=folder, env=os.environ | env, stderr=errors):
            raise SystemExit((folder / "stderr").read_text()[-5_000:])
    return json.loads((folder / "result.json").read_text())


def median_of(rounds: list[Any]) -> Any:
    """Results of one shape, with each measurement replaced by its median."""
    if isinstance(first := rounds[0], dict):
        return {key: median_of([each[key] for each in rounds]) for key in first}
    if isinstance(first, list):
        return [median_of([*same]) for same in zip(*rounds, strict=True)]
    return float(f"{median(rounds):.4g}") if isinstance(first, float) else first


# Tables.

IN_THE_DOCS = [
    *("make_loader", "make_loader, first call", "make_transitions", "windows", "collate_steps"),
    *("make_env", "evaluate, a policy", "evaluate, the expert", "true_action_values", "label"),
    *("search_tree", "view", "build", "collect", "verify", "import_file", "export safetensors"),
    *(f"update {name}" for name in ("bc", "pc", "impala", "cql", "iql", "dt", "muzero", "dyna")),
    *(f"pong-mcts {name}" for name in ("train --help", "train", "eval", "compare")),
]


def duration(seconds: float) -> str:
    number, unit = (seconds, "s") if seconds >= 0.9995 else (1_000 * seconds, "ms")
    return f"{float(f'{number:.3g}'):g} {unit}"


def table(result: dict[str, Any], names: Iterable[str] = IN_THE_DOCS) -> str:
    """A result as Markdown. The ratios are those of the large input."""
    other = result.get("against")
    heading = ["Work", "Input", "Floor", "CPU time", "Times the floor", "Peak MB"]
    lines = [heading + ["Speed-up"] * bool(other)]
    lines.append(["---"] * 3 + ["---:"] * (len(lines[0]) - 3))
    for name in names:
        found = result["rows"][name]
        sizes, seconds, floor = found["sizes"], found["seconds"], found["floor"]
        size = "; ".join(f"{size:,}" for size in sizes) + f" {found['unit']}"
        ratio = floor and seconds[-1] / (sizes[-1] * result["floors"][floor])
        line = [name, size * (sizes != [1]), floor or "", "; ".join(map(duration, seconds))]
        line += [f"{ratio:,.{int(ratio < 10)}f}" if floor else "", f"{found['peak_mb']:,.0f}"]
        line += [f"{other['rows'][name]['seconds'][-1] / seconds[-1]:.2f}"] if other else []
        lines.append(line)
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line for line in lines if line.startswith("model name"))
    return next(names, platform.machine()).rpartition(":")[2].strip()


def main(
    only: Annotated[
        list[str] | None, typer.Option(help="A row's name, or a pattern with *. Repeatable.")
    ] = None,
    against: Annotated[
        Path | None, typer.Option(help="Another checkout, which takes turns with this one.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Report the median of this many.")] = 1,
    out: Annotated[Path | None, typer.Option(help="Write the result to this JSON file.")] = None,
) -> None:
    for pattern in only or ():
        if not any(fnmatchcase(name, pattern) for name in ROWS):
            raise typer.BadParameter(f"No row is named {pattern}. They are: {'; '.join(ROWS)}.")
    if against and not (against / "pong_mcts").is_dir():
        raise typer.BadParameter(f"{against} is not a checkout of pong-mcts.")
    patterns = only or ROWS.keys() - ON_REQUEST
    names = [name for name in ROWS if any(fnmatchcase(name, each) for each in patterns)]
    if not shutil.which("mongod") and (lost := NEED_MONGODB & {*names}):
        print(f"There is no `mongod` on the PATH. Leaving out: {', '.join(sorted(lost))}.")
        names = [name for name in names if name not in lost]

    checkouts = {"this": ROOT} | ({"other": against} if against else {})
    with tempfile.TemporaryDirectory() as scratch:
        result = median_of(
            [
                {side: measure_in(at, Path(scratch, side), names) for side, at in checkouts.items()}
                for _ in range(rounds)
            ]
        )
    result = {"processor": processor(), **result["this"], "against": result.get("other")}
    if out:
        out.write_text(json.dumps(result, indent=1) + "\n")
    measured = [name for name in names if name in (result["against"] or result)["rows"]]
    print(f"\n{table(result, filter(result['rows'].__contains__, measured))}")
    if len(result["rows"]) < len(names):
        raise SystemExit("Some rows failed.")


if __name__ == "__main__":
    typer.run(main)
