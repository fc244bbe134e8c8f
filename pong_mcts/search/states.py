"""Storage for the states of a user's model at every node of a batch of search trees.

A state is a NumPy array or a torch tensor with the batch axis first, or tuples, lists and dicts of
those. Torch is never imported here: a caller who has tensors has imported it already.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from pong_mcts.errors import ShapeError, UsageError


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _leaves(state: Any, path: str = "state") -> Iterator[tuple[str, Any]]:
    """Each array of `state`, with the expression that reaches it."""
    if isinstance(state, Mapping | tuple | list):
        for key, part in state.items() if isinstance(state, Mapping) else enumerate(state):
            yield from _leaves(part, f"{path}[{key!r}]")
    elif hasattr(state, "shape"):
        yield path, state if is_tensor(state) else np.asarray(state)
    elif state is not None:
        raise UsageError(
            f"{path} is of type {type(state).__name__}. A state must be a NumPy array or a torch "
            "tensor [B, ...], or a tuple or dict of them. Put other objects in an object array."
        )


def _rebuild(like: Any, leaf_at: Callable[[str], Any], path: str = "state") -> Any:
    """A state with the containers of `like`, and the arrays that `leaf_at` gives."""
    if isinstance(like, Mapping):
        return {key: _rebuild(part, leaf_at, f"{path}[{key!r}]") for key, part in like.items()}
    if isinstance(like, tuple | list):
        parts = [_rebuild(part, leaf_at, f"{path}[{i}]") for i, part in enumerate(like)]
        return like._make(parts) if hasattr(like, "_make") else type(like)(parts)
    return None if like is None else leaf_at(path)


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
        leaves = dict(_leaves(root))
        self._root, self._layout, self._rows = root, _layout(leaves), np.arange(batch_size)
        self._buffers: dict[str, Any] = {}
        for path, leaf in leaves.items():
            if leaf.shape[:1] != (batch_size,):
                raise ShapeError(
                    f"{path} has shape {list(leaf.shape)}, but its first axis must be the batch, "
                    f"which has size {batch_size} in `prior`."
                )
            shape = nodes, *leaf.shape
            empty = leaf.new_empty(shape) if is_tensor(leaf) else np.zeros(shape, leaf.dtype)
            self._buffers[path] = empty
        self.device = next((leaf.device for leaf in leaves.values() if is_tensor(leaf)), None)
        self.store(0, root)

    def store(self, node: int, state: Any) -> None:
        """Keep `state` as that of `node` in every tree."""
        leaves = dict(_leaves(state))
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
            buffer[node] = leaf

    def gather(self, nodes: np.ndarray) -> Any:
        """A batch with the state of node `nodes[b]` from each tree `b`."""
        return _rebuild(self._root, lambda path: self._buffers[path][nodes, self._rows])
