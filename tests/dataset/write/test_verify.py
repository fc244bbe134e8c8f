import io
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import pong_mcts
from pong_mcts.runtime.files import sha256_file

TRAIN = "default/train-00000.parquet"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    out = tmp_path_factory.mktemp("verify")
    pong_mcts.collect(out, 2, simulations=2, max_steps=110, workers=1)
    return out


@pytest.fixture
def data(original, tmp_path):
    return shutil.copytree(original, tmp_path / "data")


def edit(folder, file, column, row, change):
    """Change one value, and the manifest's hash with it, so that only a replay can tell."""
    table = pq.read_table(folder / file)
    values, field = table[column].to_pylist(), table.field(column)
    values[row] = change(values[row])
    array = pa.array(values, getattr(field.type, "storage_type", field.type)).cast(field.type)
    pq.write_table(table.set_column(table.column_names.index(column), field, array), folder / file)
    manifest = json.loads((folder / "manifest.json").read_text())
    size, digest = (folder / file).stat().st_size, sha256_file(folder / file)
    manifest["files"][file] = {"bytes": size, "sha256": digest}
    (folder / "manifest.json").write_text(json.dumps(manifest))


def repaint(amount):
    def change(image):
        frame, buffer = np.array(Image.open(io.BytesIO(image["bytes"]))), io.BytesIO()
        frame[40, 7, 2] += amount
        Image.fromarray(frame).save(buffer, "PNG", compress_level=1)
        return {"bytes": buffer.getvalue(), "path": None}

    return change


def problems(folder):
    return [str(problem) for problem in pong_mcts.verify(folder, workers=1).problems]


def test_a_whole_dataset_passes_however_its_pngs_are_compressed(cli, data):
    edit(data, TRAIN, "observation", 5, repaint(0))
    code, out, _ = cli("verify", data, "--json")
    assert code == 0
    assert json.loads(out) == {"ok": True, "files": 6, "games": 2, "rows": 440, "problems": []}


@pytest.mark.parametrize(
    ("column", "change", "message"),
    [
        ("action", lambda action: (action + 1) % 6, "action is"),
        (
            "observation",
            repaint(1),
            "observation differs from the replay in 1 value(s), first at [40, 7, 2]",
        ),
        ("observation", lambda _: {"bytes": b"junk", "path": None}, "observation: "),
        ("hidden_state", lambda state: (np.array(state) + 0.1).tolist(), "hidden_state differs"),
        ("reward", lambda _: 7.0, "reward is 7.0"),
    ],
)
def test_one_changed_value_is_found_by_file_game_and_step(data, column, change, message):
    edit(data, TRAIN, column, 110 + 104, change)
    (problem,) = problems(data)
    assert problem.startswith(f"{TRAIN}, game 1, step 104: {message}")


def test_a_missing_shard_fails_the_command(cli, data):
    (data / TRAIN).unlink()
    code, out, error = cli("verify", data, "--json")
    assert (code, json.loads(out)["ok"]) == (1, False)
    assert f"{TRAIN}, game 0, step 0: the file is missing; it should hold the games [0, 1]" in error


def cut_rows(path):
    pq.write_table(pq.read_table(path).slice(1), path)


def drop_column(path):
    pq.write_table(pq.read_table(path).drop_columns("reward"), path)


def miscount(path):
    path.write_text(path.read_text().replace('"rows": 220', '"rows": 221', 1))


@pytest.mark.parametrize(
    ("file", "harm", "message"),
    [
        (TRAIN, cut_rows, "219 rows, expected 220"),
        (TRAIN, drop_column, "columns"),
        (TRAIN, lambda p: p.write_bytes(b"PAR1"), "not readable"),
        (TRAIN, lambda p: pq.write_table(pq.read_table(p), p), "SHA-256"),
        ("light/train-00001.parquet", lambda p: p.write_bytes(b""), "not part of the dataset"),
        ("logs/games.parquet", lambda p: p.unlink(), "missing"),
        ("expert.safetensors", lambda p: p.write_bytes(b"junk"), "damaged"),
        ("README.md", lambda p: p.write_text("# Mine"), "YAML"),
        ("manifest.json", miscount, "counts of default"),
    ],
)
def test_other_damage_names_its_file(data, file, harm, message):
    harm(data / file)
    first = problems(data)[0]
    assert first.startswith(file) and message in first


def test_a_wrong_return_names_its_game(data):
    edit(data, "episodes/train-00000.parquet", "return", 1, lambda _: 21.0)
    assert problems(data)[0].startswith("episodes/train-00000.parquet, game 1: return is 21.0")


def test_a_config_of_a_later_release_is_named(data):
    path = data / "manifest.json"
    path.write_text(path.read_text().replace('"light": {', '"lighter": {'))
    with pytest.raises(pong_mcts.DataError, match=r"'lighter'.*Upgrade"):
        problems(data)
