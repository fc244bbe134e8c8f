"""What all recurrent encoders share: the forms of their state, padding, and resets."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from pong_mcts.errors import ShapeError
from pong_mcts.ops.masks import as_lengths, is_sequence

State = dict[str, Tensor] | list[dict[str, Tensor]]


class Recurrent:
    """Gives `forward` to a module that can `_advance` over steps without padding or resets."""

    input_size: int
    hidden_size: int
    num_layers: int

    def _advance(self, inputs: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Output `[T, B, H]`, `h` and `c` `[layers, B, H]`, after `inputs` `[T, B, in]`."""
        raise NotImplementedError

    def forward(
        self,
        inputs: Tensor,
        prev_state: Any = None,
        list_next_state: bool = True,
        *,
        lengths: Tensor | Sequence[int] | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, State]:
        """Run over a batch of sequences.

        Args:
            inputs: `[T, B, in]`.
            prev_state: `None`; a dict with `h` and `c` of `[layers, B, H]`; or a list or tuple
                with an entry a sample: `None`, a dict or a pair, of `[layers, 1, H]`.
            list_next_state: Return the state as such a list of dicts, not as one dict.
            lengths: `[B]`. Past its length a sequence's state stands still, its input is not
                read and its output is zero.
            resets: `[T, B]` bool, true on a game's first step: the state is zeroed before it.

        Returns:
            The output, `[T, B, H]`, and the last state.
        """
        if inputs.ndim != 3 or inputs.shape[2] != self.input_size:
            raise ShapeError(f"inputs must be [T, B, {self.input_size}], got {list(inputs.shape)}.")
        if inputs.numel() == 0:
            raise ShapeError(f"The batch is empty: inputs has shape {list(inputs.shape)}.")
        h, c = self._read_state(prev_state, inputs)
        if lengths is None and resets is None:
            output, h, c = self._advance(inputs, h, c)
        else:
            output, h, c = self._advance_in_pieces(inputs, h, c, *_flags(inputs, lengths, resets))
        if not list_next_state:
            return output, {"h": h, "c": c}
        samples = zip(h.split(1, dim=1), c.split(1, dim=1), strict=True)
        return output, [{"h": one_h, "c": one_c} for one_h, one_c in samples]

    def _advance_in_pieces(
        self, inputs: Tensor, h: Tensor, c: Tensor, real: Tensor, resets: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Cut time wherever a sequence ends or resets, and advance only the real rows."""
        changes = (real[1:] != real[:-1]).any(dim=1) | resets[1:].any(dim=1)
        cuts = [0, *(changes.nonzero().flatten() + 1).tolist(), len(inputs)]
        pieces = inputs.split([end - first for first, end in pairwise(cuts)])
        outputs = []
        for first, piece in zip(cuts, pieces, strict=False):
            fresh = resets[first, :, None]
            h, c = h.masked_fill(fresh, 0), c.masked_fill(fresh, 0)
            rows = real[first].nonzero().flatten()
            output = piece.new_zeros(*piece.shape[:2], self.hidden_size)
            if len(rows):
                results = self._advance(piece[:, rows], h[:, rows], c[:, rows])
                output, h, c = (
                    whole.index_copy(1, rows, part.to(whole.dtype))
                    for whole, part in zip((output, h, c), results, strict=True)
                )
            outputs.append(output)
        return torch.cat(outputs), h, c

    def _read_state(self, state: Any, inputs: Tensor) -> tuple[Tensor, Tensor]:
        batch = inputs.shape[1]
        if state is None or isinstance(state, Mapping):
            return self._read_pair(state, batch, inputs)
        if not is_sequence(state):
            raise TypeError(
                "prev_state must be None, a dict with 'h' and 'c', or a list with an entry a "
                f"sample; got {type(state).__name__}."
            )
        if len(state) != batch:
            raise ShapeError(f"prev_state has {len(state)} entries for a batch of {batch}.")
        hs, cs = zip(*(self._read_pair(entry, 1, inputs) for entry in state), strict=True)
        return torch.cat(hs, dim=1), torch.cat(cs, dim=1)

    def _read_pair(self, state: Any, batch: int, inputs: Tensor) -> tuple[Tensor, Tensor]:
        shape = (self.num_layers, batch, self.hidden_size)
        if state is None:
            return inputs.new_zeros(shape), inputs.new_zeros(shape)
        if isinstance(state, Mapping):
            if not {"h", "c"} <= state.keys():
                raise ShapeError(f"A state needs the keys 'h' and 'c', got {list(state)}.")
            state = state["h"], state["c"]
        if not (is_sequence(state) and len(state) == 2 and all(map(torch.is_tensor, state))):
            raise TypeError(
                "A sample's state must be None, a dict or a pair of tensors; got "
                f"{type(state).__name__}. Give a whole batch's state as {{'h': h, 'c': c}}."
            )
        for name, tensor in zip("hc", state, strict=True):
            if tensor.shape != shape:
                raise ShapeError(
                    f"State {name!r} must be [layers, batch, hidden] = {list(shape)}, "
                    f"got {list(tensor.shape)}."
                )
        return state[0], state[1]


def _flags(
    inputs: Tensor, lengths: Tensor | Sequence[int] | None, resets: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`[T, B]` bool each: the real steps, and the resets among them."""
    steps, batch = inputs.shape[:2]
    ends = as_lengths([steps] * batch if lengths is None else lengths).to(inputs.device)
    if len(ends) != batch:
        raise ShapeError(f"lengths has {len(ends)} entries for a batch of {batch}.")
    if ends.max() > steps:
        raise ShapeError(f"lengths goes up to {int(ends.max())}, but inputs has {steps} steps.")
    real = torch.arange(steps, device=inputs.device)[:, None] < ends
    if resets is None:
        return real, torch.zeros_like(real)
    resets = torch.as_tensor(resets, device=inputs.device)
    if resets.shape != real.shape:
        raise ShapeError(f"resets must be [T, B] = {[steps, batch]}, got {list(resets.shape)}.")
    return real, resets.bool() & real
