"""The public names, arguments and flags of the `pong_mcts` that is imported, as JSON.

`compat/public-0.3.0.json` is what this prints for that release.
"""

import inspect
import io
import json
import re
from contextlib import redirect_stdout, suppress
from functools import cached_property
from pkgutil import resolve_name

import pong_mcts
from pong_mcts.cli.main import app

TYPES = """
batching.loader:Loader cluster.ranks:Ranks dataset.builder:PongConfig dataset.builder:PongMCTS
dataset.verify:Problem dataset.verify:Report game.emulator:Start game.evaluate:Evaluation
game.log:GameLog game.log:Plan game.log:SearchRecord game.play:Agent game.play:Decision
nets.world_model:Latent nets.world_model:WorldModel nets.world_model:WorldModelConfig
agents.expert:Expert agents.policy:PolicyAgent agents.policy:RandomAgent search.mcts:SearchResult
errors:UsageError errors:ShapeError errors:DataError errors:CheckpointError errors:TrainingError
errors:HubError errors:ClusterError errors:WorkerDied errors:WriteError benchmark.compare:Comparison
benchmark.compare:Row benchmark.compare:Cell benchmark.scores:Trial ops.intervals:Interval
dataset.tasks:Task dataset.write.trees:SearchTree game.env:PongEnv agents.function:FunctionAgent
agents.module:ModuleAgent agents.transformer:TransformerAgent nets.policy:Policy
nets.procedure:ProcedurePolicy nets.transformer:DecisionTransformer nets.custom:CustomPolicy
"""
COMMANDS = """
act build cache collect compare eval export import info publish push quickstart tasks verify view
"""
METHODS = "bc pc impala expert filtered-bc cql iql dt muzero"
NOT_MADE_BY_USERS = ("Loader", "PongMCTS", "DBRecordData", "Agent")


def arguments(function):
    """Each one's name, kind and default."""

    def default(value):
        return "a function" if inspect.isfunction(value) else repr(value)

    return [
        [p.name, p.kind.name, None if p.default is p.empty else default(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def described(thing):
    """The arguments of a function; or of a class and of each public method that is ours."""
    found = {}
    if thing.__name__ not in NOT_MADE_BY_USERS:
        with suppress(ValueError):
            found["()"] = arguments(thing)
    for owner in getattr(thing, "__mro__", ()):
        for name in vars(owner) if owner.__module__.startswith("pong_mcts") else ():
            member = getattr(thing, name, None)
            if isinstance(member, property | cached_property) and not name.startswith("_"):
                found[name] = []
            elif not name.startswith(("_", "model_")) and inspect.isroutine(member):
                found[name] = arguments(member)
    return found


def flags(command):
    with redirect_stdout(io.StringIO()) as text:
        app([*command.split(), "--help"], standalone_mode=False)
    return sorted(set(re.findall(r"(?m)(?:^  |, | / )(--[a-z-]+)", text.getvalue())))


if __name__ == "__main__":
    exports = sorted({*pong_mcts.__all__, "DBRecordData", "RecordQueue"} - {"__version__", "TASKS"})
    paths = [f"pong_mcts:{name}" for name in exports]
    paths += [f"{getattr(pong_mcts, name).__module__}:{name}" for name in exports]
    paths += [f"pong_mcts.{path}" for path in TYPES.split()]
    commands = [*COMMANDS.split(), *(f"train {method}" for method in METHODS.split())]
    entries = {path: described(resolve_name(path)) for path in paths}
    entries |= {command: flags(command) for command in commands}
    print("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items()), "}")
