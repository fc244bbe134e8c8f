"""Recurrent encoders with DI-engine's interface and parameter names."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pong_mcts.errors import ShapeError, UsageError, check_choice, check_count, check_fraction
from pong_mcts.kernels.fast_paths import (
    FusedLSTM,
    has_hooks,
    is_eager_on_cpu,
    is_full_precision,
    plain_lstm,
)
from pong_mcts.ops.losses import as_lengths, is_sequence

State = dict[str, Tensor] | list[dict[str, Tensor]]


class Recurrent:
    """Gives `forward` to a module that can `_advance` over steps without padding or resets."""

    input_size: int
    hidden_size: int
    num_layers: int
    _mixes_rows = False  # Whether a row's output depends on the other rows, as with batch norm.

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
                read and its output is zero. Lengths that are on an accelerator are taken on trust,
                because checking them would wait for it.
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
            can_wait = inputs.is_cpu or self._mixes_rows
            advance = self._advance_in_pieces if can_wait else self._advance_masked
            output, h, c = advance(inputs, h, c, *_flags(inputs, lengths, resets))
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

    def _advance_masked(
        self, inputs: Tensor, h: Tensor, c: Tensor, real: Tensor, resets: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Advance all rows step by step and keep the real ones, without reading the flags."""
        real, outputs = real[..., None], []
        for step, kept, fresh in zip(inputs.where(real, 0), real, resets[..., None], strict=True):
            h, c = h.masked_fill(fresh, 0), c.masked_fill(fresh, 0)
            output, next_h, next_c = self._advance(step[None], h, c)
            h, c = next_h.where(kept, h), next_c.where(kept, c)
            outputs.append(output)
        return torch.cat(outputs).where(real, 0), h, c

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
    if lengths is None:
        ends = torch.full([batch], steps, device=inputs.device)
    elif isinstance(lengths, Tensor) and not lengths.is_cpu:
        ends = lengths.flatten()
    elif len(ends := as_lengths(lengths)) and ends.max() > steps:
        raise ShapeError(f"lengths goes up to {int(ends.max())}, but inputs has {steps} steps.")
    if len(ends) != batch:
        raise ShapeError(f"lengths has {len(ends)} entries for a batch of {batch}.")
    real = torch.arange(steps, device=inputs.device)[:, None] < ends.to(inputs.device)
    if resets is None:
        return real, torch.zeros_like(real)
    resets = torch.as_tensor(resets, device=inputs.device)
    if resets.shape != real.shape:
        raise ShapeError(f"resets must be [T, B] = {[steps, batch]}, got {list(resets.shape)}.")
    return real, resets.bool() & real


class _StepwiseBatchNorm(nn.BatchNorm1d):
    """Batch norm over `[B, F]`, or over `[T, B, F]` with each step's own statistics."""

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim == 3:
            return torch.stack([self.forward(step) for step in input])
        if len(input) == 1:  # The longest sequence ends alone, and one row has no variance.
            assert self.running_mean is not None and self.running_var is not None
            mean, variance = self.running_mean.clone(), self.running_var.clone()
            return F.batch_norm(input, mean, variance, self.weight, self.bias, eps=self.eps)
        return super().forward(input)


_NORMS: dict[str | None, type[nn.Module]] = {
    None: nn.Identity,
    "LN": nn.LayerNorm,
    "BN": _StepwiseBatchNorm,
    "BN1": _StepwiseBatchNorm,
}


def _check_sizes(input_size: int, hidden_size: int, num_layers: int) -> None:
    check_count("input_size", input_size)
    check_count("hidden_size", hidden_size)
    check_count("num_layers", num_layers)


class LSTM(Recurrent, nn.Module):
    """An LSTM whose two projections are normalised (Ba et al., arXiv 1607.06450).

    Layer `l`'s gates are `norm[2l](x @ wx[l]) + norm[2l + 1](h @ wh[l]) + bias[l]`, in the
    order input, forget, output, candidate.

    Args:
        norm_type: `"LN"`, `"BN"` (also spelled `"BN1"`) or `None`.
        dropout: Between layers.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int,
        norm_type: str | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        _check_sizes(input_size, hidden_size, num_layers)
        check_fraction("dropout", dropout)
        if norm_type not in _NORMS:
            raise UsageError(f"Unknown norm_type {norm_type!r}. Choose from: {list(_NORMS)}.")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self._mixes_rows = _NORMS[norm_type] is _StepwiseBatchNorm

        def uniform(rows: int) -> nn.Parameter:
            bound = hidden_size**-0.5
            return nn.Parameter(torch.empty(rows, 4 * hidden_size).uniform_(-bound, bound))

        self.norm = nn.ModuleList(_NORMS[norm_type](4 * hidden_size) for _ in range(2 * num_layers))
        self.wx = nn.ParameterList(map(uniform, [input_size] + [hidden_size] * (num_layers - 1)))
        self.wh = nn.ParameterList(map(uniform, [hidden_size] * num_layers))
        self.bias = uniform(num_layers)
        self.dropout = nn.Dropout(dropout)

    def _advance(self, inputs: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, last_h, last_c = inputs, [], []
        for layer in range(self.num_layers):
            x, cell = self._layer(layer, self.dropout(x) if layer else x, h[layer], c[layer])
            last_h.append(x[-1])
            last_c.append(cell)
        return x, torch.stack(last_h), torch.stack(last_c)

    def _layer(self, layer: int, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        norm_x: Any = self.norm[2 * layer]
        norm_h: Any = self.norm[2 * layer + 1]
        wx, wh, bias = self.wx[layer], self.wh[layer], self.bias[layer]
        if is_eager_on_cpu(x, h, c, wx) and len(x) > 1 and _can_fuse(norm_x, norm_h):
            weights = wx, norm_x.weight, norm_x.bias, wh, norm_h.weight, norm_h.bias, bias
            return FusedLSTM.apply(norm_x.eps, x, h, c, *weights)
        return plain_lstm(norm_x(x @ wx) + bias, h, c, lambda state: norm_h(state @ wh))


def _can_fuse(norm_x: Any, norm_h: Any) -> bool:
    """The fused layer stands in for two ordinary layer norms, without calling them."""
    return (
        all(type(norm) is nn.LayerNorm and norm.bias is not None for norm in (norm_x, norm_h))
        and norm_x.eps == norm_h.eps
        and is_full_precision(norm_x.weight)
        and not has_hooks(norm_x, norm_h)
    )


class PytorchLSTM(Recurrent, nn.LSTM):  # type: ignore[misc]
    """A unidirectional, time-first `nn.LSTM` that takes and returns states as `LSTM` does."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.batch_first or self.bidirectional or self.proj_size:
            raise UsageError("PytorchLSTM does not take batch_first, bidirectional or proj_size.")

    def _advance(self, inputs: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        output, (h, c) = nn.LSTM.forward(self, inputs, (h.contiguous(), c.contiguous()))
        return output, h, c


class GRU(Recurrent, nn.GRUCell):  # type: ignore[misc]
    """A GRU. Layer 0 has `nn.GRUCell`'s parameter names, and the state's `c` is a copy of `h`."""

    def __init__(
        self, input_size: int, hidden_size: int, num_layers: int, dropout: float = 0.0
    ) -> None:
        _check_sizes(input_size, hidden_size, num_layers)
        check_fraction("dropout", dropout)
        super().__init__(input_size, hidden_size)
        self.num_layers = num_layers
        self.upper = nn.ModuleList(
            nn.GRUCell(hidden_size, hidden_size) for _ in range(num_layers - 1)
        )
        self.dropout = nn.Dropout(dropout)

    def _advance(self, inputs: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, last = inputs, []
        cells: list[Any] = [partial(nn.GRUCell.forward, self), *self.upper]
        for layer, (cell, state) in enumerate(zip(cells, h, strict=True)):
            outputs = []
            for step in self.dropout(x) if layer else x:
                state = cell(step, state)
                outputs.append(state)
            x = torch.stack(outputs)
            last.append(state)
        return x, torch.stack(last), torch.stack(last)


def get_lstm(
    lstm_type: str,
    input_size: int,
    hidden_size: int,
    num_layers: int = 1,
    norm_type: str | None = "LN",
    dropout: float = 0.0,
    seq_len: int | None = None,
    batch_size: int | None = None,
) -> LSTM | PytorchLSTM | GRU:
    """Make a recurrent encoder.

    Args:
        lstm_type: `normal` and `hpc` both give `LSTM`, on any device; `pytorch` and `gru` have
            no normalisation and ignore `norm_type`.
        seq_len, batch_size: Accepted for compatibility with DI-engine, and not used.
    """
    check_choice("lstm_type", lstm_type, ("normal", "pytorch", "gru", "hpc"))
    if lstm_type == "pytorch":
        return PytorchLSTM(input_size, hidden_size, num_layers, dropout=dropout)
    if lstm_type == "gru":
        return GRU(input_size, hidden_size, num_layers, dropout)
    return LSTM(input_size, hidden_size, num_layers, norm_type, dropout)
