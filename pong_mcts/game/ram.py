"""Object positions and scores from the RAM, at the addresses of AtariARI (arXiv 1906.08226)."""

import numpy as np

RAM_FACTS = {
    "ball_x": 49,
    "ball_y": 54,
    "player_y": 51,
    "enemy_y": 50,
    "player_score": 14,
    "enemy_score": 13,
}


def read_ram(ram: np.ndarray) -> dict[str, np.ndarray]:
    """Read `[n]` columns from uint8 `[n, 128]`. From a point to the next serve, `ball_y` is 0."""
    facts = {name: ram[:, address].astype(np.int16) for name, address in RAM_FACTS.items()}
    return facts | {"ball_off_court": facts["ball_y"] == 0}
