import numpy as np

from pong_mcts.game.log import read_logs
from pong_mcts.game.objects import object_positions
from pong_mcts.game.replay import replay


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
