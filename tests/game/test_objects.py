import numpy as np
import pytest

from pong_mcts.errors import ShapeError
from pong_mcts.game.log import read_logs
from pong_mcts.game.objects import UNITS, measure_objects, object_positions
from pong_mcts.game.replay import replay
from pong_mcts.spec import COURT_COLOUR


def test_what_the_pixels_show_is_where_the_ram_says_it_is(short_games):
    log = read_logs(short_games / "logs/games.parquet")[0]
    frames, ram = zip(
        *(seen for seen, _ in replay(log, lambda g: (g.observation(), g.ram))), strict=True
    )
    seen, true = (
        object_positions(np.array(frames)),
        np.array(ram)[:, [49, 54, 51, 50]].astype(float),
    )
    assert np.isnan(seen[:10, :2]).all()  # The ball is not served yet.
    for column, scale in enumerate([96 / 160, *[96 / 210] * 3]):
        shown = ~np.isnan(seen[:, column])
        offsets = seen[shown, column] - scale * true[shown, column]
        assert shown.sum() > 80 and np.median(abs(offsets - np.median(offsets))) < 2
        assert np.corrcoef(seen[shown, column], true[shown, column])[0, 1] > 0.95


def test_drawn_objects_are_measured_where_they_were_drawn():
    frames = np.full((2, 96, 96, 3), COURT_COLOUR, np.uint8)
    frames[:, 30:38, 84:86] = 92, 186, 92
    frames[0, 60:67, 10:12], frames[0, 20:22, 41] = (213, 130, 74), 236
    drawn = [[41, 20.5, 33.5, 63, 8], [np.nan, np.nan, 33.5, np.nan, 8]]
    np.testing.assert_allclose(measure_objects(frames), drawn, atol=UNITS.max() / 2)
    with pytest.raises(ShapeError):
        measure_objects(frames[:, :84, :84])
