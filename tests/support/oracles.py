"""Independent routes to the answers that the tests check, and data to check them on."""

import json
import os
import subprocess
import sys
from pathlib import Path

import ale_py
import cv2
import datasets
import numpy as np
import pytest
import torch
from ale_py import roms
from safetensors import safe_open
from safetensors.torch import load_file

from pong_mcts.nets.policy import Policy, PolicyConfig

ROOT = Path(__file__).parents[2]


def raw_game(seed, noops, protocol, actions, difficulty=0, mode=0):
    """Frames, rewards and game-over flags from ale-py and OpenCV alone, as the design has it."""
    ale = ale_py.ALEInterface()
    ale.setInt("random_seed", seed)
    ale.setFloat("repeat_action_probability", {"v4": 0.0, "sticky": 0.25}[protocol])
    ale.loadROM(str(roms.get_rom_path("pong")))
    if difficulty or mode:
        ale.setDifficulty(difficulty)
        ale.setMode(mode)
    ale.reset_game()
    minimal = ale.getMinimalActionSet()
    assert [a.name for a in minimal] == ["NOOP", "FIRE", "RIGHT", "LEFT", "RIGHTFIRE", "LEFTFIRE"]
    for _ in range(noops):
        ale.act(minimal[0])
    screens, rewards, over = [ale.getScreenRGB()], [], []
    for action in actions:
        held = [(ale.act(minimal[action]), ale.getScreenRGB()) for _ in range(4)]
        screens.append(np.maximum(held[2][1], held[3][1]))
        rewards.append(sum(reward for reward, _ in held))
        over.append(ale.game_over())
    frames = [cv2.resize(s, (96, 96), interpolation=cv2.INTER_AREA) for s in screens]
    return np.stack(frames), rewards, over


def reference_path(name):
    path = ROOT.parent / "shared" / "reference" / name
    if not path.exists():
        pytest.skip(f"The upstream numbers are not at ../shared/reference/{path.name}.")
    return path


def reference(name):
    return load_file(reference_path(f"{name}.safetensors"))


def reference_cases(name):
    """Each case's tensors and settings."""
    with safe_open(reference_path(f"{name}.safetensors"), "pt") as file:
        settings = json.loads(file.metadata()["params"])
    cases = {case: {} for case in settings}
    for key, tensor in reference(name).items():
        case, part = key.split(".")
        cases[case][part] = tensor
    return [(cases[case], settings[case]) for case in settings]


def noise_dataset(lengths, seed=0):
    """Games of the given lengths whose frames are pure noise, and those frames."""
    rng = np.random.default_rng(seed)
    total = sum(lengths)
    frames = rng.integers(256, size=(total, 96, 96, 3), dtype=np.uint8)
    steps = np.concatenate([np.arange(n) for n in lengths])
    columns = {
        "observation": [datasets.Image().encode_example(frame) for frame in frames],
        "action": rng.integers(6, size=total),
        "reward": rng.integers(-1, 2, size=total).astype(np.float32),
        "terminated": steps == np.repeat(lengths, lengths) - 1,
        "truncated": np.zeros(total, bool),
        "episode_id": np.repeat(10 * np.arange(len(lengths)) + 7, lengths),
        "step": steps,
    }
    dataset = datasets.Dataset.from_dict(columns).cast_column("observation", datasets.Image())
    return dataset, frames


def run_python(code, *args, cwd=None, **env):
    """The stdout of `code` in a new interpreter."""
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, args)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | env,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def opinionated_policy(core="none"):
    torch.manual_seed(0)
    policy = Policy(PolicyConfig(core=core, width=16))
    torch.nn.init.normal_(policy.head.weight)
    return policy
