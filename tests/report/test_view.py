"""What the game page shows of each kind of data."""

import re
from dataclasses import replace

import datasets
import numpy as np
import pytest
from pages import data_of, go, marked, picture, step_of, table
from safetensors.numpy import save_file

import pong_mcts
from pong_mcts.dataset.games import Games, open_games
from pong_mcts.dataset.source import LoadedRows
from pong_mcts.dataset.write.card import hidden_state_picture
from pong_mcts.errors import DataError, UsageError
from pong_mcts.report import view as view_module
from pong_mcts.report import view_contents
from pong_mcts.report.view_contents import _q_when_halved
from pong_mcts.search.mcts import Expansion, GumbelSettings, root_visits
from pong_mcts.spec import ACTION_NAMES

NODES = """box => {
  for (let fold; (fold = box.querySelector("details:not([open]) > summary")); ) fold.click();
  return [...box.querySelectorAll("[data-path]")].map(n => [...n.children].map(c => c.innerText));
}"""


def check_tree(page, selector, tree):
    """The page's tree, fully unfolded, has each node's action, visits, prior and Q-value."""
    found = sorted(
        (a, int(n), float(p), float(q)) for a, n, p, q in page.eval_on_selector(selector, NODES)
    )
    q, priors = tree.rewards + tree.discounts * tree.values, tree.priors[tree.parents, tree.actions]
    nodes = zip([ACTION_NAMES[a] for a in tree.actions], tree.visits, priors, q, strict=True)
    wanted = [*nodes][1:]
    assert len(found) == len(wanted)
    assert all(any(node == pytest.approx(w, abs=7e-4) for node in found) for w in wanted)


@pytest.mark.slow
def test_the_page_shows_each_steps_row_and_the_result(show, whole_games):
    rows = pong_mcts.load(whole_games).with_format("numpy")
    rewards = np.array(rows["reward"])[np.array(rows["episode_id"]) == 0]
    page, points = show(whole_games), np.flatnonzero(rewards)
    assert page.evaluate("Object.keys(data.recorded.trees).length") == len(rewards)
    assert page.inner_text("h1") == "whole: default/train, game 0, played by expert"
    page.keyboard.press("End")
    final = pong_mcts.load(whole_games, "episodes").with_format("numpy")[0]["final_frame"]
    np.testing.assert_equal(picture(page, "#frame", len(rewards), 96), final)
    assert f"Won 21\N{EN DASH}{(rewards < 0).sum()}" in page.inner_text("#deck")
    keys = {"p": points[-1], "P": points[-2], "Home": 0, "n": points[0]}
    keys |= {"Shift+ArrowRight": points[0] + 10, "ArrowLeft": points[0] + 9}
    for key, step in keys.items():
        page.keyboard.press(key)
        row = rows[int(step)]
        np.testing.assert_equal(picture(page, "#frame", step, 96), row["observation"])
        assert page.inner_text("#action").split()[0] == ACTION_NAMES[row["action"]]
        line = page.inner_text("#recorded .line b").split(" → ")
        assert line == [ACTION_NAMES[a] for a in row["search_path"] if a >= 0]
        value = float(page.inner_text("#recorded .value b"))
        assert value == pytest.approx(row["root_value"], abs=6e-4)
        assert int(page.inner_text("#reward")) == row["reward"]
        np.testing.assert_equal(table(page, "recorded")["Visit count"], row["visit_counts"])
        channel, y, x = np.unravel_index(row["hidden_state"].argmax(), (64, 6, 6))
        hidden = picture(page, "#hidden", step, 48)
        assert hidden[channel // 8 * 6 + y, channel % 8 * 6 + x, 0] == 255
    assert marked(page, "won") == np.flatnonzero(rewards > 0).tolist()


def test_a_noisy_game_marks_its_noise_and_overruled_priors(
    visit, full_page, noisy_game, noisy_rows
):
    page, chosen = visit(full_page), np.array([line[0] for line in noisy_rows["search_path"]])
    trees = pong_mcts.search_tree(noisy_game, 0, range(len(chosen)))
    priors = np.array([tree.priors[0] for tree in trees])
    for kind, other in (("strayed", noisy_rows["action"]), ("overruled", priors.argmax(1))):
        steps = np.flatnonzero(chosen != other).tolist()
        assert marked(page, kind) == steps
        page.keyboard.press("End")
        for button, step in ((0, steps[-1]), (0, steps[-2]), (1, steps[-1])):
            page.locator(f"#{kind} button").nth(button).click()
            assert step_of(page) == step
    assert len(marked(page, "strayed")) > len(chosen) / 2
    # The priors tell a reversal from a near tie, in the remark, the table and the tree.
    remark = page.inner_text("#recorded .remark")
    assert f"{priors[step].max():.3f}" in remark and f"{priors[step, chosen[step]]:.3f}" in remark
    visits = noisy_rows["visit_counts"][step, [chosen[step], priors[step].argmax()]]
    assert re.search(r"Visits decided: \w+ got {}, and \w+ {}\.".format(*visits), remark)
    assert table(page, "recorded")["Prior"] == pytest.approx(priors[step], abs=6e-4)
    check_tree(page, "#tree", trees[step])
    larger = pong_mcts.search_tree(noisy_game, 0, step, 20)
    check_tree(page, "#agent-tree", larger)
    np.testing.assert_equal(table(page, "agent")["Visit count"], larger.visit_counts)


def test_the_end_shows_the_result_and_nothing_of_the_last_step(visit, full_page, noisy_rows):
    page, rewards = visit(full_page, "#step=259"), noisy_rows["reward"]
    page.keyboard.press("ArrowRight")
    result = f"Cut off at {(rewards > 0).sum()}\N{EN DASH}{(rewards < 0).sum()}"
    assert f"Return {rewards.sum():.0f} in 260 steps" in page.inner_text("#deck")
    for panel in ("#deck", "#recorded", "#agent"):
        assert result in page.inner_text(panel)
        assert not any(name in page.inner_text(panel) for name in ACTION_NAMES)
    for panel in ("#tree", "#agent-tree", "#hidden-card"):
        assert "The game is over" in page.inner_text(panel)
    assert not page.is_visible("#hidden") and "259" not in page.inner_text("#opinions")


@pytest.mark.slow
def test_games_of_gumbel_search_with_and_without_their_weights(show, all_players):
    page = show(all_players, config="medium")
    rows = pong_mcts.load(all_players, "medium")[:150]
    go(page, step := marked(page, "overruled")[0])
    choice = ACTION_NAMES[rows["search_path"][step][0]]
    assert page.inner_text("#tree [data-path] .action") == choice
    assert page.inner_text("#recorded .chosen td").endswith(choice)
    assert "Gumbel search with 16 simulations" in page.inner_text("#recorded")
    check_tree(page, "#tree", pong_mcts.search_tree(all_players, rows["episode_id"][0], step))

    # What decided is the Q-values at the loser's last visit, which the final ones need not show.
    for step in marked(page, "overruled"):
        go(page, step)
        found = re.search(r"Q-value, (\S+) against (\S+),", page.inner_text("#recorded .remark"))
        assert float(found[1]) >= float(found[2])
    assert "played by medium" in page.inner_text("h1")

    page = show(all_players, config="replay")
    assert "changed as it learned" in page.inner_text("#note")
    assert "changed as it learned" in page.inner_text("#hidden-card")
    assert [*table(page, "recorded")] == ["Visit count"]


def test_the_q_values_at_a_halving_are_the_means_of_the_first_returns():
    """The second action's first return is 0.4, and every later one is 0.4 - 0.5 * 0.2."""
    prior, zero = np.array([[0.6, 0.4]]), np.zeros(1)

    def model(parents, actions, leaf):
        if parents[0] == 0:
            return Expansion(0.1 + 0.3 * actions, zero + 0.5, prior, zero)
        return Expansion(zero, zero + 1, prior, zero - 0.2)

    tree, choices = GumbelSettings(5).grow(prior, zero, model)
    assert choices == 1 and root_visits(tree).tolist() == [[2, 3]]
    assert _q_when_halved(tree, choices)[0] == pytest.approx([(0.4 + 0.3) / 2, (0.1 + 0) / 2])


def test_a_missing_search_or_hidden_state_is_explained(show, tmp_path):
    pong_mcts.collect(tmp_path / "random", 1, agent="random", max_steps=5, workers=1)
    page = show(tmp_path / "random")
    assert "had no search" in page.inner_text("#note") and not page.is_visible("#strayed")
    assert "played at random" in page.inner_text("h1")
    assert "had no world model" in page.inner_text("#hidden-card")
    pong_mcts.collect(tmp_path / "prior", 1, simulations=0, max_steps=1, workers=1)
    assert "had no search" in show(tmp_path / "prior").inner_text("#note")
    page = show(tmp_path / "prior", config="light")
    assert "--config default" in page.inner_text("#hidden-card") and not page.is_visible("#hidden")


@pytest.mark.parametrize("has_scoreboard", [True, False])
def test_imported_data(show, noisy_rows, tmp_path, has_scoreboard):
    frames, actions = noisy_rows["observation"][:120].astype(np.uint8), noisy_rows["action"][:120]
    frames[:, :11] *= has_scoreboard
    save_file({"obs": frames, "actions": actions}, tmp_path / "file")
    pong_mcts.import_file(tmp_path / "file", tmp_path / "imported")
    page = show(tmp_path / "imported", agent=lambda _: 0)
    assert "imported" in page.inner_text("#note")
    assert "had no hidden states" in page.inner_text("#hidden-card")
    assert marked(page, "disagreements") == np.flatnonzero(actions > 1).tolist()
    page.keyboard.press("End")
    np.testing.assert_equal(picture(page, "#frame", 120, 96), frames[-1])
    result = "Cut off at 0" if has_scoreboard else "Result unknown"
    assert result in page.inner_text("#deck") and "last recorded frame" in page.inner_text("#deck")


@pytest.mark.slow
def test_a_long_game(show, noisy_game, noisy_rows, monkeypatch):
    """One game's rows, 16 times over: several steps share each pixel of the timeline."""
    (game,) = open_games(noisy_game)
    table = datasets.concatenate_datasets([pong_mcts.load(noisy_game)] * 16)
    repeated = replace(game, places=((LoadedRows(table), 0),), length=game.length * 16)
    monkeypatch.setattr(view_module, "open_games", lambda *_, **__: Games([repeated]))
    page, lost = show(noisy_game), np.flatnonzero(np.tile(noisy_rows["reward"], 16) < 0)
    whole, lane = (page.locator(name).bounding_box() for name in ("#curve", "#curve .lost"))
    for step in lost[::-9]:
        page.mouse.click(whole["x"] + whole["width"] * step / 4160, lane["y"] + lane["height"] / 2)
        frame = picture(page, "#frame", step, 96)
        np.testing.assert_equal(frame, noisy_rows["observation"][step % 260])
    go(page, 4159)
    assert "one in every 2" in page.inner_text("#hidden-title")


def test_a_game_too_long_for_the_page_keeps_what_matters(show, noisy_game, noisy_rows, monkeypatch):
    """The limits are lowered, so that a short game meets them."""
    lost = np.flatnonzero(noisy_rows["reward"][:250] < 0)
    monkeypatch.setattr(view_contents, "MAX_STEPS", 250)
    monkeypatch.setattr(view_contents, "MAX_HIDDEN_STATES", 125)
    monkeypatch.setattr(view_module, "MAX_BYTES", 230_000)
    page = show(noisy_game, agent="expert", simulations=12)
    assert "first 250 of 260 steps" in page.inner_text("#note")
    data = page.evaluate("({trees: Object.keys(data.agent.trees), stride: data.hidden.stride})")
    carried, stride = {*map(int, data["trees"])}, data["stride"]
    assert f"{len(carried)} of the 250 steps carry a tree" in page.inner_text("#opinions")
    assert {*range(lost[-1] - 29, lost[-1] + 1)} < carried and stride > 1

    go(page, step := min({*range(250)} - carried))
    assert page.locator("#agent-tree [data-path]").count() == 0
    assert table(page, "agent")["Visit count"].sum() == 12
    page.click("#agent-tree button")
    assert abs(step_of(page) - step) == min(abs(t - step) for t in carried)
    assert page.locator("#agent-tree [data-path]").count() > 0

    go(page, 26 * stride + 1)
    said = page.inner_text("#hidden-title")
    assert f"at step {26 * stride}:" in said and f"one in every {stride}" in said
    expected = hidden_state_picture(noisy_rows["hidden_state"][26 * stride]) // 16 * 17
    np.testing.assert_equal(picture(page, "#hidden", 26, 48)[..., 0], expected)


def test_the_layout_without_rewards_gets_them_from_its_log(tmp_path):
    from small_release import small_release

    from pong_mcts.dataset.game import ReplayedGame
    from pong_mcts.dataset.write.build import write_games

    log, config = small_release()[0], "Pong-v4-expert-MCTS"
    write_games(tmp_path / "data", Games([ReplayedGame.of(log)]), [config], 1)
    pong_mcts.view(tmp_path / "data", tmp_path / "page.html")
    assert sum(data_of(tmp_path / "page.html")["rewards"]) == 1000 * log.score != 0


def test_a_users_text_stays_text(show, copy_of_short_games):
    name = "<!--<script><img src=x onerror=console.error(1)> {{data}} {{script}}"

    def policy(frame):
        return 0

    policy.__name__ = f"</script>{name}"
    page = show(copy_of_short_games.rename(copy_of_short_games.with_name(name)), agent=policy)
    assert page.inner_text("h1") == f"{name}: default/train, game 0, played by expert"
    assert page.inner_text("#agent h2") == f"Agent: </script>{name}"
    assert page.locator("img").count() == 0


def test_mistakes_write_nothing(short_games, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "game-0.html").write_text("mine")
    with pytest.raises(UsageError, match="already exists"):
        pong_mcts.view(short_games)
    with pytest.raises(UsageError, match=r"no game 10.*0 to 9"):
        pong_mcts.view(short_games, episode=10)
    for limit, message in ((1000, "first 100 frames"), (50_000, "page would take")):
        monkeypatch.setattr(view_module, "MAX_BYTES", limit)
        with pytest.raises(DataError, match=f"{message}.*limit is 15 MB"):
            pong_mcts.view(short_games, episode=1)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
