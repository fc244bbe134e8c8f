"""Showing a recorded game to any agent, and keeping what it would have done at each step."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from pong_mcts.agents.expert import Expert
from pong_mcts.agents.load import AnyPolicy, load_agent
from pong_mcts.agents.own import FunctionAgent, ModuleAgent
from pong_mcts.agents.policy import PolicyAgent
from pong_mcts.dataset.bundled import bundled_players
from pong_mcts.errors import UsageError
from pong_mcts.game.play import Agent, Decision, checked_decision, hook_of, playing
from pong_mcts.game.recorder import search_row
from pong_mcts.nets.checkpoint import MODEL_FILE
from pong_mcts.nets.custom import outputs_of
from pong_mcts.report.view_game import Game
from pong_mcts.report.view_opinion import Opinion
from pong_mcts.report.view_q_values import add_q_values
from pong_mcts.report.view_search import search_opinion
from pong_mcts.runtime.progress import progress_bar
from pong_mcts.search.mcts import SearchResult
from pong_mcts.spec import MAX_STEPS, NUM_ACTIONS
from pong_mcts.train.methods.dt import TransformerAgent

MAX_SIMULATIONS = 10_000_000  # Over all steps of the game. They take several minutes.
_MAX_NAME = 200


class ExplainedAgent:
    """The agent that a page explains. `options` are those of `load_agent`."""

    def __init__(self, source: AnyPolicy, **options: Any) -> None:
        self._agent = load_agent(source, **options)
        self._run = source if isinstance(source, str | os.PathLike) else None
        self._method = options.get("method")
        self.name = _name_of(source)[:_MAX_NAME]

    def check_size(self, rows: int) -> None:
        """Refuse a search that would take too long."""
        steps = min(rows, MAX_STEPS)
        simulations = self._agent.settings.simulations if isinstance(self._agent, Expert) else 0
        if steps * simulations > MAX_SIMULATIONS:
            raise UsageError(
                f"{simulations:,} simulations at each of {steps:,} steps exceed the limit of "
                f"{MAX_SIMULATIONS:,} for one page. Use at most {MAX_SIMULATIONS // steps:,}."
            )

    def opinion_of(self, game: Game) -> Opinion:
        # Our search has no memory, so it can take many steps at once. A subclass might have one.
        if type(self._agent) is Expert:
            return search_opinion(self.name, self._agent, game)
        with _keeping_outputs(self._agent) as (agent, outputs), playing(agent, 1, seed=0):
            decisions = [*_follow(agent, game)]
        opinion = _opinion_of(self.name, decisions)
        if len(outputs) == game.steps:
            opinion.columns["output"] = np.array(outputs)
        add_q_values(opinion, game, self._agent, self._run, self._method)
        _finish(opinion, self._agent, game)
        return opinion


def _follow(agent: Agent, game: Game) -> Iterator[Decision]:
    """Its decision at each step, when its history is the recorded game and not its own choices."""
    observe, memory = hook_of(agent, "observe", 2), None
    stacks = (stack for batch in game.stacks() for stack in batch)
    with progress_bar("Asking the agent", game.steps, "step") as bar:
        for stack, action, reward in zip(stacks, game.actions, game.rewards, strict=True):
            decision = checked_decision(agent.act(stack[None], [memory]), 1)
            if decision.memories is not None:
                memory = decision.memories[0]
            # An agent may fill the same arrays again at its next step.
            search = None
            if decision.search is not None:
                counts, value, line = search_row(decision.search, 0)
                parts = np.array([counts.tolist()]), np.array([float(value)]), [[*map(int, line)]]
                search = SearchResult(decision.probabilities.argmax(1), *parts)
            yield Decision(decision.probabilities.astype(np.float64), search=search)
            if observe is not None:
                observe(np.array([int(action)]), np.array([float(reward)]))
            bar.update()


def _opinion_of(name: str, decisions: list[Decision]) -> Opinion:
    probabilities = np.concatenate([decision.probabilities for decision in decisions])
    best = probabilities == probabilities.max(1, keepdims=True)
    opinion = Opinion(name, best, {"probability": probabilities})
    if any(decision.search for decision in decisions):
        unknown: tuple[np.ndarray, float, list[int]] = np.full(NUM_ACTIONS, np.nan), np.nan, []
        rows = [search_row(d.search, 0) if d.search else unknown for d in decisions]
        counts, values, lines = zip(*rows, strict=True)
        opinion.columns["visits"] = np.array(counts, np.float64)
        opinion.values, opinion.lines = np.array(values), [*lines]
        opinion.notes.append("Its search reports the root and one line, so there is no tree.")
    return opinion


def _finish(opinion: Opinion, agent: Agent, game: Game) -> None:
    """Drop the probabilities if they add nothing, and say what the columns mean."""
    columns, notes = opinion.columns, opinion.notes
    if len(columns) > 1 and (columns["probability"].max(1) == 1).all():
        del columns["probability"]
    elif isinstance(agent, PolicyAgent | TransformerAgent):
        notes.append(f"It samples its actions at temperature {agent.temperature:g}.")
    if "output" in columns:
        notes.append("The outputs are its network's: a policy's logits, or a Q-network's Q-values.")
    if "reward" not in game.rows and isinstance(agent, TransformerAgent):
        notes.append("This data has no rewards, so its return-to-go never changed.")


@contextmanager
def _keeping_outputs(agent: Agent) -> Iterator[tuple[Agent, list[np.ndarray]]]:
    """The agent, and a list that gets its network's six scores at each step.

    A greedy agent's probabilities are all 0 or 1, and only its scores tell a near tie.
    """
    outputs: list[np.ndarray] = []

    def keep(module: nn.Module, inputs: Any, answer: Any) -> None:
        scores = outputs_of(answer)[0]
        is_float = isinstance(scores, Tensor) and scores.is_floating_point()
        if is_float and scores.shape[-1:] == (NUM_ACTIONS,):
            outputs.append(np.array(scores.reshape(-1, NUM_ACTIONS)[-1].tolist()))

    network: nn.Module
    if isinstance(agent, ModuleAgent):
        agent = copy(agent)  # A TorchScript module takes no hooks, but a wrapper around it does.
        network = agent.function = nn.Sequential(agent.function)
    elif isinstance(agent, PolicyAgent | TransformerAgent):
        network = agent.policy
    else:
        yield agent, outputs
        return
    with network.register_forward_hook(keep):
        yield agent, outputs


def _name_of(source: Any) -> str:
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        path = path.parent if path.name == MODEL_FILE else path
        # A page gets shared, so it names no folder above the run.
        return path.resolve().name if path.is_absolute() or not path.name else path.as_posix()
    if isinstance(source, FunctionAgent):
        source = source.function
    if bundled := bundled_players().get(str(getattr(source, "sha256", ""))):
        return bundled.stem
    return str(getattr(source, "__name__", type(source).__name__))
