import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import pong_mcts
from pong_mcts.errors import DataError, UsageError
from pong_mcts.report import view as view_module
from pong_mcts.report import view_search
from pong_mcts.spec import ACTION_NAMES

PIXELS = "c => [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data]"


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        pytest.skip("Chromium is not installed.")
    with sync_playwright() as playwright:
        no_hosts = "--host-resolver-rules=MAP * ~NOTFOUND"
        yield playwright.chromium.launch(executable_path=program, args=[no_hosts])


@pytest.fixture
def show(browser, tmp_path):
    """Open a game's page. It must raise no error, and fetch nothing but itself."""
    page, trouble = browser.new_page(offline=True), []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda m: m.type != "error" or trouble.append(m.text))
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or trouble.append(r.url))

    def open_page(data, **options):
        pong_mcts.view(data, tmp_path / "page.html", **options)
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield open_page
    page.close()
    assert trouble == []


def picture(page, canvas, index, side):
    expect(page.locator(canvas)).to_have_attribute("data-shows", str(index))
    return np.reshape(page.eval_on_selector(canvas, PIXELS), (side, side, 4))[..., :3]


@pytest.mark.slow
def test_the_page_shows_each_steps_row(show, whole_games, monkeypatch):
    monkeypatch.setattr(view_search, "MAX_NODES", 2_000)
    rows = pong_mcts.load(whole_games).with_format("numpy")
    rewards = np.array(rows["reward"])[np.array(rows["episode_id"]) == 0]
    page, points = show(whole_games), np.flatnonzero(rewards)
    page.keyboard.press("End")
    final = pong_mcts.load(whole_games, "episodes").with_format("numpy")[0]["final_frame"]
    np.testing.assert_equal(picture(page, "#frame", len(rewards), 96), final)
    keys = {"p": points[-1], "P": points[-2], "Home": 0, "n": points[0]}
    for key, step in (
        keys | {"Shift+ArrowRight": points[0] + 10, "ArrowLeft": points[0] + 9}
    ).items():
        page.keyboard.press(key)
        row = rows[int(step)]
        np.testing.assert_equal(picture(page, "#frame", step, 96), row["observation"])
        assert page.inner_text("#action") == ACTION_NAMES[row["action"]]
        assert page.inner_text("#line").split(" → ") == [
            ACTION_NAMES[a] for a in row["search_path"]
        ]
        assert float(page.inner_text("#value")) == pytest.approx(row["root_value"], abs=0.006)
        assert int(page.inner_text("#reward")) == row["reward"]
        counts = page.locator("#visits span:last-child").all_inner_texts()
        assert counts == [str(count) for count in row["visit_counts"]]
        channel, y, x = np.unravel_index(row["hidden_state"].argmax(), (64, 6, 6))
        hidden = picture(page, "#hidden", step, 48)
        assert hidden[channel // 8 * 6 + y, channel % 8 * 6 + x, 0] == 255
    assert page.get_attribute(".won", "d").count("M") == (rewards > 0).sum()


def test_play_pause_and_scrub(show, short_games):
    page = show(short_games, episode=9, config="light")
    assert not page.is_visible("#hidden")
    page.fill("#scrub", "125")
    page.keyboard.press("Space")
    expect(page.locator("#step")).to_have_text("the end")
    expect(page.locator("#play")).to_have_text("Play")
    page.click("#play")
    assert page.inner_text("#play") == "Pause" and int(page.input_value("#scrub")) < 125
    page.keyboard.press("Space")
    assert page.inner_text("#play") == "Play"
    for jump in ("n", "End", "ArrowLeft"):
        page.click("#play")
        page.keyboard.press(jump)
        assert page.inner_text("#play") == "Play"


def test_it_marks_and_finds_noise_and_overruled_priors(show, short_games):
    page, rows = show(short_games), pong_mcts.load(short_games)[:130]
    chosen = np.array([line[0] for line in rows["search_path"]])
    favourites = [
        tree.priors[0].argmax() for tree in pong_mcts.search_tree(short_games, 0, range(130))
    ]
    for kind, other in (("strayed", rows["action"]), ("overruled", favourites)):
        steps = np.flatnonzero(chosen != other)
        assert page.get_attribute(f"#curve .{kind}", "d").count("M") == len(steps) > 2
        page.keyboard.press("End")
        for button, step in ((0, steps[-1]), (0, steps[-2]), (1, steps[-1])):
            page.locator(f"#{kind} button").nth(button).click()
            assert page.input_value("#scrub") == str(step)
        assert ACTION_NAMES[(chosen if kind == "strayed" else favourites)[step]] in page.inner_text(
            "#remark"
        )


def test_the_address_keeps_the_step(show, short_games):
    page = show(short_games)
    page.fill("#scrub", "40")
    page.keyboard.press("End")
    for move, step in (
        (page.reload, 130),
        (page.go_back, 40),
        (lambda: page.goto(page.url[:-1]), 4),
    ):
        move()
        expect(page.locator("#frame")).to_have_attribute("data-shows", str(step))
        assert page.input_value("#scrub") == str(step) and page.url.endswith(f"#step={step}")


def test_the_tree_is_the_searchs_and_says_which_steps_carry_one(show, short_games, monkeypatch):
    monkeypatch.setattr(view_search, "MAX_NODES", 7 * 44)
    page, tree = show(short_games), pong_mcts.search_tree(short_games, 0, 99)
    page.fill("#scrub", "100")
    assert "Steps 0, 3, 6" in page.inner_text("#note") and "step 99" in page.inner_text(
        "#tree-title"
    )
    branches = page.locator("#tree i").evaluate_all("all => all.map(i => i.parentNode.textContent)")
    worth = tree.rewards + tree.discounts * tree.values
    wanted = [
        (ACTION_NAMES[a], n, round(q, 3))
        for a, n, q in zip(tree.actions, tree.visits, worth, strict=True)
    ]
    found = [(w[0][:-1], int(w[1]), float(w[-1])) for w in map(str.split, branches)]
    assert sorted(found) == sorted(wanted[1:])


def test_a_game_without_search_says_so_and_fits_a_phone(show, short_games, tmp_path):
    pong_mcts.collect(tmp_path / "random", 1, agent="random", max_steps=90, workers=1)
    page = show(tmp_path / "random")
    assert "had no search" in page.inner_text("#note") and not page.is_visible("#strayed")
    (tmp_path / "page.html").unlink()
    page.set_viewport_size({"width": 320, "height": 600})
    show(short_games)
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    for key in ("Tab", "Tab", "Tab", "Enter", "Space"):  # To the button of the next step.
        page.keyboard.press(key)
    assert page.inner_text("#step") == "step 2 of 129"


def test_a_long_game_thins_its_hidden_states(show, short_games, monkeypatch):
    monkeypatch.setattr(view_module, "_MAX_HIDDEN_STATES", 50)
    page = show(short_games)
    page.fill("#scrub", "104")
    assert "at step 102:" in page.inner_text("#hidden-title")
    state = pong_mcts.load(short_games).with_format("numpy")[102]["hidden_state"]
    expected = view_module.hidden_state_picture(state) // 16 * 17
    np.testing.assert_equal(picture(page, "#hidden", 34, 48)[..., 0], expected)


def test_text_from_the_dataset_stays_text(show, copy_of_short_games):
    name = "<!--<script><img src=x onerror=console.error(1)> {{data}}"
    page = show(copy_of_short_games.rename(copy_of_short_games.with_name(name)))
    assert page.inner_text("h1") == f"{name}: default/train, game 0"
    assert page.locator("img").count() == 0


@pytest.mark.slow
def test_mistakes_write_nothing(short_games, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "game-0.html").write_text("mine")
    with pytest.raises(UsageError, match="already exists"):
        pong_mcts.view(short_games)
    with pytest.raises(UsageError, match=r"no game 10.*0 to 9"):
        pong_mcts.view(short_games, episode=10)
    monkeypatch.setattr(view_module, "MAX_BYTES", 1000)
    with pytest.raises(DataError, match="limit is 15 MB"):
        pong_mcts.view(short_games, episode=1)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
