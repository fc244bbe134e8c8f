"""Stable-Baselines3's PPO in our environment, on stacked frames, scored by our `evaluate`.

pip install stable-baselines3
python examples/with_stable_baselines3.py
"""

import gymnasium
import numpy as np
import typer
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

import pong_mcts


def green(stacks: np.ndarray) -> np.ndarray:
    """`[..., 4, 96, 96]` from `[..., 4, 96, 96, 3]`: `CnnPolicy` reads the frames as channels."""
    return stacks[..., 1]


def make_env() -> gymnasium.Env:
    space = gymnasium.spaces.Box(0, 255, (4, 96, 96), np.uint8)
    env = pong_mcts.make_env("sticky", frame_stack=4)
    return gymnasium.wrappers.TransformObservation(env, green, space)


def main(steps: int = 2_000_000, num_envs: int = 8, episodes: int = 10) -> None:
    model = PPO(
        "CnnPolicy",
        make_vec_env(make_env, num_envs, seed=0),
        learning_rate=2.5e-4,
        n_steps=128,
        batch_size=32 * num_envs,
        n_epochs=4,
        clip_range=0.1,
        ent_coef=0.01,
        seed=0,
        verbose=1,
    )
    model.learn(steps)

    def act(stacks: np.ndarray) -> np.ndarray:
        return model.predict(green(stacks), deterministic=True)[0]

    agent = pong_mcts.load_agent(act, frame_stack=4, batched=True)
    print("Mean return:", pong_mcts.evaluate(agent, episodes, "sticky").mean_return)


if __name__ == "__main__":
    typer.run(main)
