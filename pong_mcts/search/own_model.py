"""`mcts`: tree search in a user's own model.

A state is a NumPy array or a torch tensor with the batch axis first, or tuples, lists and dicts of
those. Torch is never imported here: a caller who has tensors has imported it already.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from copy import deepcopy
from typing import Any

import numpy as np

from pong_mcts.errors import ShapeError, UsageError, check_choice, summary
from pong_mcts.search.mcts import Expansion, GumbelSettings, SearchResult, SearchSettings, search

RULES = {"puct": SearchSettings, "gumbel": GumbelSettings}
MAX_EDGES = 100_000_000  # In all trees of one call. They take 1.6 GB.
_SUM_TOLERANCE = 0.02  # A softmax in bfloat16 is this far from summing to 1.


def mcts(
    prior: Any,
    value: Any,
    state: Any,
    recurrent_fn: Callable[[Any, Any], tuple[Any, Any, Any, Any, Any]],
    *,
    simulations: int = 50,
    rule: str = "puct",
) -> SearchResult:
    """Search from `B` roots at once, over any number `A` of actions. It uses no randomness.

    The inputs may be NumPy arrays or torch tensors, and no gradients are recorded. The result's
    `actions` `[B]`, `visit_counts` `[B, A]` and `root_values` `[B]` are NumPy arrays. The search
    does not depend on the unit of the rewards and values.

    Args:
        prior: `[B, A]` probabilities (not logits) of the actions at the roots. An action whose
            prior is 0 is never taken, at any depth.
        value: `[B]` value estimates of the roots.
        state: The model's states at the roots: an array `[B, ...]`, or a tuple or dict of them.
            Each node has its own copy, so `recurrent_fn` may change it.
        recurrent_fn: `recurrent_fn(state, action)` returns `(reward, discount, prior, value,
            next_state)`, and is called once per simulation. `action` is int64 `[B]`, and is a
            tensor on the state's device if the state has tensors. `reward` and `discount` are the
            transition's, `[B]` or one number. `prior` `[B, A]` and `value` `[B]` are those of
            `next_state`, which has the shapes of `state`. A discount of 0 ends the episode: that
            row's prior and value are ignored, and its next state is never passed back.
        simulations: The number of nodes added to each tree, from 0 to 10,000.
        rule: `puct` is MuZero's search, and `gumbel` is Gumbel MuZero's without the noise. That
            considers the 16 most probable actions at the root.
    """
    check_choice("rule", rule, RULES)
    settings = RULES[rule](simulations)
    if not callable(recurrent_fn):
        raise UsageError(f"recurrent_fn must be a function, got {recurrent_fn!r:.80}.")
    priors = _as_floats("prior", prior)
    if priors.ndim != 2 or not priors.size:
        raise ShapeError(
            f"prior has shape {list(priors.shape)}, expected [B, A]. For one root, add a batch "
            "axis of size 1."
        )
    if priors.size * (simulations + 1) > MAX_EDGES:
        raise UsageError(
            f"{len(priors):,} trees of {simulations:,} simulations and {priors.shape[1]:,} actions "
            f"would have over {MAX_EDGES:,} edges. Search from fewer roots at once."
        )
    values = _as_floats("value", value, priors.shape[:1])
    _check_prediction("", priors, values)
    torch = sys.modules.get("torch")
    with torch.no_grad() if torch else nullcontext():
        model = _OwnModel(recurrent_fn, state, priors.shape, simulations + 1)
        return search(priors, values, model, settings)


class _OwnModel:
    """`recurrent_fn` as the search's `Model`, for priors of `shape` and trees of `nodes` nodes.

    A tree that has reached its episode's end still needs a row in the batch. That row repeats the
    episode's last move, so that the model is only asked about states and actions that can occur.
    """

    def __init__(
        self, recurrent_fn: Callable[..., Any], root: Any, shape: tuple[int, ...], nodes: int
    ) -> None:
        self._recurrent_fn, self._shape, self._rows = recurrent_fn, shape, np.arange(shape[0])
        self._states = NodeStates(root, shape[0], nodes)
        self._ended = np.zeros((nodes, shape[0]), bool)
        self._moves = np.zeros((2, nodes, shape[0]), np.int64)  # Each node's parent and action.

    def __call__(self, parents: np.ndarray, actions: np.ndarray, leaf: int) -> Expansion:
        over = self._ended[parents, self._rows]
        self._moves[:, leaf] = parents, actions = np.where(
            over, self._moves[:, parents, self._rows], [parents, actions]
        )
        if (device := self._states.device) is not None:
            actions = sys.modules["torch"].as_tensor(actions, device=device)
        output = self._recurrent_fn(self._states.gather(parents), actions)
        reward, discount, prior, value = expansion = _expansion_of(output, self._shape)
        self._ended[leaf] = ended = over | (discount == 0)
        prior[ended], value[ended] = 1 / self._shape[1], 0
        _check_prediction("`recurrent_fn`'s ", prior, value, reward=reward, discount=discount)
        self._states.store(leaf, output[4])
        return expansion


def _expansion_of(output: Any, shape: tuple[int, ...]) -> Expansion:
    """Check the shapes of what `recurrent_fn` returned, for priors of `shape`."""
    if not isinstance(output, tuple | list) or len(output) != 5:
        found = f"{len(output)} values" if isinstance(output, tuple | list) else f"{output!r:.80}"
        raise UsageError(
            f"`recurrent_fn` returned {found}, expected the five values "
            "(reward, discount, prior, value, next_state)."
        )
    return Expansion(
        reward=_as_floats("`recurrent_fn`'s reward", output[0], shape[:1], or_scalar=True),
        discount=_as_floats("`recurrent_fn`'s discount", output[1], shape[:1], or_scalar=True),
        prior=_as_floats("`recurrent_fn`'s prior", output[2], shape),
        value=_as_floats("`recurrent_fn`'s value", output[3], shape[:1]),
    )


def _as_floats(
    name: str, given: Any, shape: tuple[int, ...] | None = None, *, or_scalar: bool = False
) -> np.ndarray:
    """A new float64 array, so that the compiled search sees one type whatever the model's is."""
    try:
        given = given.detach().cpu().double().numpy() if is_tensor(given) else given
        array = np.array(given, np.float64, order="C")
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"{name} is not an array of numbers ({summary(error)}).") from None
    if shape is not None and array.shape != shape:
        if array.ndim or not or_scalar:
            raise ShapeError(f"{name} has shape {list(array.shape)}, expected {list(shape)}.")
        array = np.full(shape, array)
    return array


def _check_prediction(
    whose: str, priors: np.ndarray, value: np.ndarray, **more: np.ndarray
) -> None:
    for name, array in {"prior": priors, "value": value, **more}.items():
        if not (finite := np.isfinite(array)).all():
            raise UsageError(f"{whose}{name} must be finite, but it holds {array[~finite][0]}.")
    sums = priors.sum(axis=1)
    if priors.min() < 0 or np.abs(sums - 1).max() > _SUM_TOLERANCE:
        raise UsageError(
            f"{whose}prior must hold probabilities, but its rows sum to {sums.min():.3g} "
            f"to {sums.max():.3g} and its minimum is {priors.min():.3g}. Apply a softmax to logits."
        )


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _map_arrays(function: Callable[[str, Any], Any], state: Any, path: str = "state") -> Any:
    """`state` with `function(path, array)` for each array. A path is an expression for it."""
    if isinstance(state, Mapping):
        return {key: _map_arrays(function, state[key], f"{path}[{key!r}]") for key in state}
    if isinstance(state, tuple | list):
        parts = [_map_arrays(function, part, f"{path}[{i}]") for i, part in enumerate(state)]
        return state._make(parts) if hasattr(state, "_make") else type(state)(parts)
    if hasattr(state, "shape"):
        return function(path, state if is_tensor(state) else np.asarray(state))
    if state is not None:
        raise UsageError(
            f"{path} is of type {type(state).__name__}. A state must be a NumPy array or a torch "
            "tensor [B, ...], or a tuple or dict of them. Put other objects in an object array."
        )
    return None


def _leaves(state: Any) -> dict[str, Any]:
    """The arrays of `state`, by their paths."""
    leaves: dict[str, Any] = {}
    _map_arrays(leaves.setdefault, state)
    return leaves


def _layout(leaves: Mapping[str, Any]) -> dict[str, str]:
    return {
        path: f"{'tensor' if is_tensor(leaf) else 'array'} {list(leaf.shape)}"
        for path, leaf in leaves.items()
    }


class NodeStates:
    """The states of `nodes` nodes in each of `batch_size` trees. Node 0 holds `root`.

    States are copied in and out, so a model may change its argument or reuse its output.

    Attributes:
        device: The device of the state's first tensor, or `None` if it has no tensors.
    """

    def __init__(self, root: Any, batch_size: int, nodes: int) -> None:
        leaves = _leaves(root)
        self._root, self._layout, self._rows = root, _layout(leaves), np.arange(batch_size)
        self._buffers: dict[str, Any] = {}
        for path, leaf in leaves.items():
            if leaf.shape[:1] != (batch_size,):
                raise ShapeError(
                    f"{path} has shape {list(leaf.shape)}, but its first axis must be the batch, "
                    f"which has size {batch_size} in `prior`."
                )
            shape = nodes, *leaf.shape
            try:
                empty = leaf.new_empty(shape) if is_tensor(leaf) else np.zeros(shape, leaf.dtype)
            except (MemoryError, RuntimeError) as error:  # Torch raises the second.
                raise UsageError(
                    f"Keeping {path} for {nodes:,} nodes takes {nodes * leaf.nbytes / 2**30:,.1f} "
                    "GiB, which is not free. Use fewer roots or simulations, or a smaller state."
                ) from error
            self._buffers[path] = empty
        self.device = next((leaf.device for leaf in leaves.values() if is_tensor(leaf)), None)
        self.store(0, root)

    def store(self, node: int, state: Any) -> None:
        """Keep `state` as that of `node` in every tree."""
        leaves = _leaves(state)
        if _layout(leaves) != self._layout:
            raise ShapeError(
                f"`recurrent_fn` returned a next state of {_layout(leaves)}. It must be like the "
                f"root's state, which is {self._layout}."
            )
        for path, leaf in leaves.items():
            buffer = self._buffers[path]
            if leaf.dtype != buffer.dtype:  # An integer root must not round the states below it.
                if is_tensor(leaf):
                    buffer = buffer.to(sys.modules["torch"].promote_types(buffer.dtype, leaf.dtype))
                else:
                    buffer = buffer.astype(np.promote_types(buffer.dtype, leaf.dtype), copy=False)
                self._buffers[path] = buffer
            buffer[node] = _unshared(path, leaf)

    def gather(self, nodes: np.ndarray) -> Any:
        """A batch with the state of node `nodes[b]` from each tree `b`."""

        def gathered(path: str, _: Any) -> Any:
            return _unshared(path, self._buffers[path][nodes, self._rows])

        return _map_arrays(gathered, self._root)


def _unshared(path: str, array: Any) -> Any:
    """`array`, with a deep copy of each row if it holds Python objects."""
    if is_tensor(array) or not array.dtype.hasobject:
        return array
    try:
        return np.concatenate([deepcopy(row) for row in np.split(array, len(array))])
    except Exception as error:  # A user's `__deepcopy__` may raise anything.
        raise UsageError(
            f"Each node needs a state of its own, but {path} cannot be copied ({summary(error)}). "
            "Keep what cannot be copied outside the state, or give it a `__deepcopy__`."
        ) from error
