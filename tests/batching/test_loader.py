import json
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import noise_dataset, run_python

import pong_mcts
from pong_mcts import collate_sequences, make_loader
from pong_mcts.batching import frame_store
from pong_mcts.errors import DataError, UsageError

LENGTHS = [1, 13, 4, 8, 21]
IDS = [7, 17, 27, 37, 47]
EVERY_STEP = [(game, step) for game, n in zip(IDS, LENGTHS, strict=True) for step in range(n)]


@pytest.fixture(scope="module")
def noise():
    return noise_dataset(LENGTHS)


def labelled_steps(batches):
    return [
        (int(batch.episode_ids[b]), batch.labels.steps[b] + t)
        for batch in batches
        for b, t in batch.labels.assistant_mask.nonzero().tolist()
    ]


@given(st.integers(1, 9), st.integers(1, 14), st.integers(1, 5), st.integers(0, 5))
def test_windows_are_the_literal_slices_even_of_dense_frames(noise, size, window, stack, burn_in):
    dataset, frames = noise
    rewards, actions = dataset["reward"][:], dataset["action"][:]
    options = {"window": window, "frame_stack": stack, "burn_in": burn_in, "discount": 0.5}
    batches = list(make_loader(dataset, batch_size=size, **options))
    assert sorted(labelled_steps(batches)) == EVERY_STEP

    for batch in batches:
        assert batch.observations.shape[1:] == (burn_in + window, stack, 96, 96, 3)
        scores = iter(batch.labels.scores)
        for b, (game, length) in enumerate(zip(batch.episode_ids, batch.lengths, strict=True)):
            origin, first = EVERY_STEP.index((game, 0)), batch.labels.steps[b]
            context = int(batch.labels.assistant_mask[b].argmax())
            assert context == min(burn_in, first + context)
            for t in range(length):
                shown = [origin + max(first + t - back, 0) for back in reversed(range(stack))]
                assert np.array_equal(batch.observations[b, t], frames[shown])
                here, end = shown[-1], origin + LENGTHS[IDS.index(game)]
                assert batch.rewards[b, t] == rewards[here]
                assert batch.terminated[b, t] == (here == end - 1)
                assert batch.labels.target_ids[b, t] == (actions[here] if t >= context else -100)
                if t >= context:
                    expected = sum(0.5**k * r for k, r in enumerate(rewards[here:end]))
                    assert next(scores) == pytest.approx(expected, abs=1e-6)
            assert not batch.observations[b, length:].any()
            assert not batch.rewards[b, length:].any() and not batch.terminated[b, length:].any()


@pytest.mark.parametrize(
    ("stride", "expected"),
    [(3, [(0, 5), (3, 5), (6, 5), (9, 4)]), (6, [(0, 5), (6, 5), (12, 1)]), (13, [(0, 5)])],
)
def test_stride_spaces_the_windows(noise, stride, expected):
    options = {"window": 5, "stride": stride, "episodes": [17], "shuffle": False}
    (batch,) = make_loader(noise[0], batch_size=99, **options)
    assert list(zip(batch.labels.steps, batch.lengths.tolist(), strict=True)) == expected


@given(st.integers(1, 6), st.integers(2, 7), st.integers(1, 5))
def test_ranks_share_each_step_once_in_equally_many_batches(noise, ranks, size, window):
    loaders = [
        make_loader(noise[0], batch_size=size, window=window, rank=rank, world_size=ranks)
        for rank in range(ranks)
    ]
    shares = [list(loader) for loader in loaders]
    assert sorted(step for share in shares for step in labelled_steps(share)) == EVERY_STEP
    assert len({len(sized) for sized in shares + loaders}) == 1
    assert all(1 <= len(batch) <= size for share in shares for batch in share)


@pytest.mark.parametrize("context", ["fork", "spawn"])
@pytest.mark.slow
def test_workers_change_nothing(noise, context):
    options = {"batch_size": 3, "window": 4, "frame_stack": 2}
    loader = make_loader(noise[0], num_workers=2, multiprocessing_context=context, **options)
    assert list(loader) == list(make_loader(noise[0], **options))


def test_passes_are_seeded_and_reshuffled_and_leave_torchs_stream_alone(noise):
    def passes(seed):
        loader = make_loader(noise[0], batch_size=4, window=2, seed=seed)
        return [labelled_steps(loader) for _ in range(2)]

    before = torch.get_rng_state()
    first, second = passes(0)
    assert [first, second] == passes(0) and first != second and first != passes(1)[0]
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("taken", [0, 2, 7])
def test_a_resumed_loader_goes_on_where_the_old_one_stopped(noise, taken):
    def fresh(**options):
        return make_loader(noise[0], batch_size=4, window=2, **options)

    unbroken, broken, resumed = fresh(), fresh(num_workers=1), fresh()
    expected = [batch for _ in range(4) for batch in unbroken]
    seen = [*broken, *islice(broken, taken)]
    resumed.load_state_dict(json.loads(json.dumps(broken.state_dict())))
    seen += [*resumed, *resumed]
    assert len(seen) >= 3 * len(unbroken) == 21 and seen == expected[: len(seen)]
    with pytest.raises(UsageError, match="another seed"):
        fresh(seed=1).load_state_dict(broken.state_dict())


def test_whole_games_equal_the_collated_rows(short_games):
    rows = pong_mcts.load(short_games).with_format("numpy")
    options = {"episodes": [3, 1], "hidden_states": True, "shuffle": False}
    (batch,) = make_loader(short_games, batch_size=2, window=130, **options)
    assert batch == collate_sequences([rows[130:260], rows[390:520]])


def test_the_store_is_small(whole_games):
    store = make_loader(whole_games, config="light", batch_size=1, window=1).store
    size = sum(path.stat().st_size for path in store.folders[0].iterdir())
    assert size / len(store.columns["step"]) <= 2000


@given(st.integers(0, 2**31), st.sampled_from([0, 1e-4, 0.05, 1]))
def test_the_frame_code_is_lossless(seed, density):
    rng = np.random.default_rng(seed)
    frames = rng.integers(256, size=(5, 96, 96, 3), dtype=np.uint8)
    frames[rng.random(frames.shape) >= density] = 9
    background = frame_store.background_of(frames)
    counts, places, words = frame_store.encode(frames, background).values()
    order = rng.permutation(6) - 1
    decoder = frame_store.Decoder((background, counts.cumsum(), places, words))
    for decoder._decoded in (0, 10**9):  # With NumPy, and compiled.
        out = decoder(order)
        assert np.array_equal(out, frames[order] * (order >= 0)[:, None, None, None])
    assert np.array_equal(decoder(order, cropped=True), out[:, 16:88, :, 1])


def first_batch(folder):
    options = {"batch_size": 2, "window": 130, "shuffle": False}
    return next(iter(make_loader(folder, config="light", split="test", **options)))


def test_the_store_is_keyed_by_content(short_games, copy_of_short_games, own_cache, capsys):
    original = first_batch(short_games)
    assert "Frame store" in capsys.readouterr().err
    assert first_batch(copy_of_short_games) == original
    assert "Frame store" not in capsys.readouterr().err

    shard = copy_of_short_games / "light/test-00000.parquet"
    table = pq.read_table(shard)
    pq.write_table(table.set_column(1, table.field(1), pa.array([5] * 130)), shard)
    assert first_batch(copy_of_short_games).actions.unique().tolist() == [5]


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["words.bin", "action.bin", "index.json"])
@pytest.mark.parametrize("harm", [flip_a_byte, lambda p: p.write_bytes(b""), lambda p: p.unlink()])
def test_a_damaged_store_is_rebuilt(short_games, own_cache, monkeypatch, name, harm):
    # A clock far ahead makes the files count as settled, so their hashes are remembered.
    monkeypatch.setattr("pong_mcts.runtime.cache.time", type("Clock", (), {"time": lambda: 1e12}))
    original = first_batch(short_games)
    assert first_batch(short_games) == original
    (path,) = own_cache.glob(f"frames-*/*/{name}")
    harm(path)
    assert first_batch(short_games) == original


@pytest.mark.slow
def test_two_processes_build_one_store(whole_games, own_cache, tmp_path):
    code = """
import os, sys, time, zlib
from pong_mcts import make_loader
from pong_mcts.batching import frame_store as store
open(f"{sys.argv[2]}/{os.getpid()}.ready", "w").close()
while sum(name.endswith("ready") for name in os.listdir(sys.argv[2])) < 2:
    time.sleep(0.01)
build = store._fill
store._fill = lambda *args: print("built") or build(*args)
batch = next(iter(make_loader(sys.argv[1], config="light", batch_size=8, window=8)))
print(zlib.crc32(batch.observations.numpy().tobytes()))
"""
    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(lambda _: run_python(code, whole_games, tmp_path).split(), "ab"))
    assert outputs[0][-1] == outputs[1][-1]
    assert (outputs[0] + outputs[1]).count("built") == 1
    assert sum(path.is_dir() for path in own_cache.glob("frames-*/*")) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": [0, 9, 44]}, r"Unknown episode ids \[9, 44\]"),
        ({"episodes": []}, "episodes is empty"),
        ({"episodes": 3}, "list of episode ids"),
        ({"batch_size": 0}, "batch_size"),
        ({"window": -1}, "window"),
        ({"frame_stack": 0}, "frame_stack"),
        ({"stride": 0}, "stride"),
        ({"burn_in": -2}, "burn_in"),
        ({"rank": 2, "world_size": 2}, "rank"),
        ({"rank": 0}, "both"),
        ({"task": "hard"}, "Unknown task"),
        ({"split": "dev"}, "split 'dev'"),
        ({"config": "episodes"}, "Unknown config 'episodes'"),
        ({"config": "light", "hidden_states": True}, "no 'hidden_state'"),
        ({"window": 90_000, "batch_size": 8}, "8 GiB"),
    ],
)
def test_bad_options_are_named(short_games, options, message):
    with pytest.raises((UsageError, DataError), match=message):
        make_loader(short_games, **{"batch_size": 2, "window": 3} | options)


def test_rows_out_of_order_are_refused(noise):
    with pytest.raises(DataError, match="Game 17 jumps from step 1 to 3"):
        make_loader(noise[0].select([1, 2, 4]), batch_size=1, window=2)
    with pytest.raises(DataError, match="mixed up"):
        make_loader(noise[0].shuffle(seed=0), batch_size=1, window=2)


def test_pinning_is_skipped_on_apples_accelerator(noise, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda _: pytest.fail("MPS raises here."))
    with pytest.warns(UserWarning, match="MPS"):
        batch = next(iter(make_loader(noise[0], batch_size=2, window=2, pin_memory=True)))
    assert batch.pin_memory() == next(iter(make_loader(noise[0], batch_size=2, window=2)))
