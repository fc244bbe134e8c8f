"""Atari Pong played by a search expert: build the dataset, load it fast, train on it.

Names are imported on first use, so `import pong_mcts` loads neither torch nor datasets.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pong_mcts.spec import VERSION as __version__

if TYPE_CHECKING:
    from pong_mcts.agents.load import load_agent as load_agent
    from pong_mcts.batching.batch import Batch as Batch
    from pong_mcts.batching.collate import collate_sequences as collate_sequences
    from pong_mcts.batching.collate import collate_steps as collate_steps
    from pong_mcts.batching.labels import DataLabels as DataLabels
    from pong_mcts.batching.loader import make_loader as make_loader
    from pong_mcts.batching.queue import DBRecordData as DBRecordData
    from pong_mcts.batching.queue import RecordQueue as RecordQueue
    from pong_mcts.batching.records import RecordData as RecordData
    from pong_mcts.batching.records import collate_records as collate_records
    from pong_mcts.batching.windows import windows as windows
    from pong_mcts.cluster.ranks import join_ranks as join_ranks
    from pong_mcts.dataset.build import build as build
    from pong_mcts.dataset.collect import collect as collect
    from pong_mcts.dataset.export import export as export
    from pong_mcts.dataset.load import load as load
    from pong_mcts.dataset.publish import publish as publish
    from pong_mcts.dataset.upstream.importer import import_file as import_file
    from pong_mcts.dataset.verify import verify as verify
    from pong_mcts.errors import PongError as PongError
    from pong_mcts.game.evaluate import evaluate as evaluate
    from pong_mcts.nets.recurrent import GRU as GRU
    from pong_mcts.nets.recurrent import LSTM as LSTM
    from pong_mcts.nets.recurrent import PytorchLSTM as PytorchLSTM
    from pong_mcts.nets.recurrent import get_lstm as get_lstm
    from pong_mcts.ops.masks import is_sequence as is_sequence
    from pong_mcts.ops.masks import sequence_mask as sequence_mask
    from pong_mcts.ops.schedule import Scheduler as Scheduler
    from pong_mcts.ops.vtrace import vtrace as vtrace
    from pong_mcts.report.view import view as view
    from pong_mcts.train.impala.hyperparameters import (
        ImpalaLearnerHyperparameters as ImpalaLearnerHyperparameters,
    )
    from pong_mcts.train.impala.learner import ImpalaLearner as ImpalaLearner
    from pong_mcts.train.impala.learner import reduce_impala_results as reduce_impala_results
    from pong_mcts.train.impala.loss import Rollouts as Rollouts

_EXPORTS = {
    "agents.load": ("load_agent",),
    "batching.batch": ("Batch",),
    "batching.collate": ("collate_sequences", "collate_steps"),
    "batching.labels": ("DataLabels",),
    "batching.loader": ("make_loader",),
    "batching.records": ("RecordData", "collate_records"),
    "batching.windows": ("windows",),
    "cluster.ranks": ("join_ranks",),
    "dataset.build": ("build",),
    "dataset.collect": ("collect",),
    "dataset.export": ("export",),
    "dataset.load": ("load",),
    "dataset.publish": ("publish",),
    "dataset.upstream.importer": ("import_file",),
    "dataset.verify": ("verify",),
    "errors": ("PongError",),
    "game.evaluate": ("evaluate",),
    "nets.recurrent": ("GRU", "LSTM", "PytorchLSTM", "get_lstm"),
    "ops.masks": ("is_sequence", "sequence_mask"),
    "ops.schedule": ("Scheduler",),
    "ops.vtrace": ("vtrace",),
    "report.view": ("view",),
    "train.impala.hyperparameters": ("ImpalaLearnerHyperparameters",),
    "train.impala.learner": ("ImpalaLearner", "reduce_impala_results"),
    "train.impala.loss": ("Rollouts",),
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = [*sorted(_MODULES), "__version__"]
# These need an extra, so `import *` must not reach them.
_MODULES |= dict.fromkeys(("DBRecordData", "RecordQueue"), "batching.queue")


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
