"""The `datasets` builder behind this dataset. It needs the pong-mcts package.

Reading the Parquet files does not need it: `datasets.load_dataset(folder)` is enough.
The builder makes the same rows anew, by replaying game logs:

    builder = PongMCTS(config_name="light", episodes=2)
    builder.download_and_prepare()
    rows = builder.as_dataset("train")
"""

from pong_mcts.dataset.builder import PongConfig, PongMCTS

__all__ = ["PongConfig", "PongMCTS"]
