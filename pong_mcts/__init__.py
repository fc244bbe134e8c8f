"""Atari Pong played by a search expert: build the dataset, load it fast, train on it.

`__init__.pyi` lists the exports. Each is imported on first use, so `import pong_mcts` loads
neither torch nor datasets.
"""

import lazy_loader

from pong_mcts.runtime.moved import keep_old_paths
from pong_mcts.spec import VERSION as __version__

__getattr__, __dir__, _exports = lazy_loader.attach_stub(__name__, __file__)
# The record queue needs an extra, so `import *` must not reach it.
__all__ = [*sorted(set(_exports) - {"DBRecordData", "RecordQueue"}), "__version__"]

keep_old_paths(
    __name__,
    {
        "agents.transformer": "train.methods.dt",
        "batching.queue": "records.queue",
        "batching.records": "records.record",
        "cluster": "runtime",
        "cluster.ranks": "runtime.ranks",
        "dataset.build": "dataset.write.build",
        "dataset.collect": "dataset.write.collect",
        "dataset.export": "dataset.write.export",
        "dataset.publish": "dataset.write.publish",
        "dataset.verify": "dataset.write.verify",
        "train.push": "benchmark.push",
        "nets.procedure": "train.methods.pc",
        "nets.transformer": "train.methods.dt",
    },
)
