"""d3rlpy's discrete CQL on our games, scored by our `evaluate`.

d3rlpy pins an old Gymnasium, so it needs an environment of its own, as in `scripts/test_peers`.

python examples/with_d3rlpy.py data
"""

import d3rlpy
import numpy as np
import typer

import pong_mcts


def main(
    data: str, config: str = "mixed", games: int = 24, updates: int = 20_000, episodes: int = 10
) -> None:
    # d3rlpy keeps every frame in memory, so it gets one channel, and games from all over the split.
    ids = pong_mcts.make_loader(data, config=config, batch_size=1, window=1).episode_ids
    chosen, logged = ids[:: max(1, len(ids) // games)], []
    for game in chosen:
        (steps,) = pong_mcts.make_transitions(
            data, config=config, episodes=[game], batch_size=27_000, frame_stack=1, shuffle=False
        )
        logged.append(
            d3rlpy.dataset.Episode(
                observations=steps.observations[..., 1].contiguous().numpy(),
                actions=steps.actions[:, None].numpy(),
                rewards=steps.rewards[:, None].numpy(),
                terminated=bool(steps.terminated[-1]),
            )
        )
    buffer = d3rlpy.dataset.ReplayBuffer(
        d3rlpy.dataset.InfiniteBuffer(),
        transition_picker=d3rlpy.dataset.FrameStackTransitionPicker(4),
        episodes=logged,
        action_space=d3rlpy.ActionSpace.DISCRETE,
        action_size=6,
    )

    d3rlpy.seed(0)
    scaler = d3rlpy.preprocessing.PixelObservationScaler()
    cql = d3rlpy.algos.DiscreteCQLConfig(observation_scaler=scaler).create()
    quiet = d3rlpy.logging.NoopAdapterFactory()
    cql.fit(buffer, n_steps=updates, n_steps_per_epoch=min(updates, 1000), logger_adapter=quiet)

    def act(stacks: np.ndarray) -> np.ndarray:
        return cql.predict(stacks[..., 1])

    agent = pong_mcts.load_agent(act, frame_stack=4, batched=True)
    print("Mean return:", pong_mcts.evaluate(agent, episodes, "sticky").mean_return)


if __name__ == "__main__":
    typer.run(main)
