"""`pong-mcts import`'s peak memory on a large file and on a tenth of it.

    scripts/install bench
    python scripts/bench/importing.py

The files hold the release's first game, over and over. It needs 6 GB of disk.
"""

import json
import tempfile
from pathlib import Path

import typer
from memory import peak_memory
from safetensors import safe_open

import pong_mcts


def repeat(source: Path, out: Path, times: int) -> None:
    """Piece by piece, since the library's writer holds every array whole."""
    with safe_open(source, "np") as file:
        arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        types = {key: file.get_slice(key).get_dtype() for key in arrays}
    header, end = {}, 0
    for key, array in arrays.items():
        start, end = end, end + array.nbytes * times
        shape = [len(array) * times, *array.shape[1:]]
        header[key] = {"dtype": types[key], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with out.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        stream.writelines(array.data for array in arrays.values() for _ in range(times))


def main(gigabytes: float = 5) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        game, large = folder / "game.safetensors", folder / "large.safetensors"
        pong_mcts.build(folder / "built", episodes=1, configs=["default"])
        pong_mcts.export(folder / "built", game)
        for size in (gigabytes / 10, gigabytes):
            repeat(game, large, int(size * 1e9 / game.stat().st_size) + 1)
            peak = peak_memory("import", large, folder / str(size))
            print(f"a file of {large.stat().st_size / 1e9:.2f} GB: {peak / 1e9:.2f} GB of memory")


if __name__ == "__main__":
    typer.run(main)
