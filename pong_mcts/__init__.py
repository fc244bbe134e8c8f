"""Atari Pong played by a search expert: build the dataset, load it fast, train on it.

`__init__.pyi` lists the exports. Each is imported on first use, so `import pong_mcts` loads
neither torch nor datasets.
"""

import lazy_loader

from pong_mcts.game.protocols import register_environments as _register_environments
from pong_mcts.spec import VERSION as __version__

__getattr__, __dir__, _exports = lazy_loader.attach_stub(__name__, __file__)
# The record queue needs an extra, so `import *` must not reach it.
__all__ = [*sorted(set(_exports) - {"DBRecordData", "RecordQueue"}), "__version__"]

_register_environments("pong_mcts:make_env")
