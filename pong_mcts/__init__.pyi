from .agents.evaluate import evaluate as evaluate
from .agents.load import load_agent as load_agent
from .batching.batch import Batch as Batch
from .batching.collate import collate_sequences as collate_sequences
from .batching.collate import collate_steps as collate_steps
from .batching.labels import DataLabels as DataLabels
from .batching.loader import make_loader as make_loader
from .batching.transitions import Transitions as Transitions
from .batching.transitions import make_transitions as make_transitions
from .batching.windows import windows as windows
from .benchmark.compare import compare as compare
from .benchmark.grid import run_benchmark as run_benchmark
from .benchmark.push import push_policy as push_policy
from .benchmark.tune import tune as tune
from .dataset.load import load as load
from .dataset.tasks import TASKS as TASKS
from .dataset.upstream.importer import import_file as import_file
from .dataset.write.action_values import true_action_values as true_action_values
from .dataset.write.build import build as build
from .dataset.write.collect import collect as collect
from .dataset.write.export import export as export
from .dataset.write.label import label as label
from .dataset.write.publish import publish as publish
from .dataset.write.trees import search_tree as search_tree
from .dataset.write.verify import verify as verify
from .errors import PongError as PongError
from .game.env import make_env as make_env
from .game.play import Decision as Decision
from .nets.recurrent import GRU as GRU
from .nets.recurrent import LSTM as LSTM
from .nets.recurrent import PytorchLSTM as PytorchLSTM
from .nets.recurrent import get_lstm as get_lstm
from .ops.losses import Term as Term
from .ops.masks import is_sequence as is_sequence
from .ops.masks import sequence_mask as sequence_mask
from .ops.schedule import Scheduler as Scheduler
from .ops.vtrace import vtrace as vtrace
from .records.queue import DBRecordData as DBRecordData
from .records.queue import RecordQueue as RecordQueue
from .records.record import RecordData as RecordData
from .records.record import collate_records as collate_records
from .report.view import view as view
from .runtime.ranks import join_ranks as join_ranks
from .search.own_model import mcts as mcts
from .train.fit import fit as fit
from .train.impala.hyperparameters import (
    ImpalaLearnerHyperparameters as ImpalaLearnerHyperparameters,
)
from .train.impala.learner import ImpalaLearner as ImpalaLearner
from .train.impala.learner import reduce_impala_results as reduce_impala_results
from .train.impala.loss import Rollouts as Rollouts
from .train.method import Method as Method
from .train.restore import load_network as load_network

__version__: str
