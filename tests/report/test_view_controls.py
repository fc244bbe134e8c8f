"""Moving through the game page with the mouse, the keyboard and the address."""

import re

import numpy as np
import pytest
from pages import go, marked, step_of
from playwright.sync_api import expect

END = 260
SCREENS = {"desktop": (1280, 720), "tablet": (768, 1024), "phone": (320, 568), "turned": (667, 375)}

# Every distinct layout of the controls and of the page itself, over some steps.
LAYOUTS = """steps => {
  const slider = document.querySelector("#scrub");
  const controls = [...document.querySelectorAll("button, input, #curve, .tree, html")];
  scrollTo(0, 1e6);  // Here a change of the page's height would move everything.
  return [...new Set(steps.map((step) => {
    slider.value = step;
    slider.dispatchEvent(new Event("input"));
    return JSON.stringify(controls.map((control) => control.getBoundingClientRect()));
  }))].length;
}"""
# The jump buttons that cannot be pressed while the whole frame is in sight.
HIDING_THE_FRAME = """buttons => buttons.filter((button) => {
  button.scrollIntoView({ block: "end" });
  const frame = document.querySelector("#frame").getBoundingClientRect();
  const box = button.getBoundingClientRect();
  const onTop = button.contains(document.elementFromPoint(box.x + 10, box.y + 10));
  return !onTop || frame.top < 0 || frame.bottom > innerHeight || frame.width < 96;
}).map((button) => button.outerHTML)"""
FOCUS = "[document.activeElement.closest('.tree')?.id, document.activeElement.dataset.path]"


@pytest.mark.parametrize("screen", SCREENS)
def test_controls_stay_put_and_the_frame_stays_in_sight(visit, full_page, screen):
    page = visit(full_page, size=SCREENS[screen])
    steps = [*range(0, END + 1, 13), *marked(page, "lost"), *marked(page, "overruled")[:8]]
    assert page.evaluate(LAYOUTS, steps) == 1
    assert page.evaluate("document.documentElement.scrollWidth") <= SCREENS[screen][0]
    assert page.eval_on_selector_all("#jumps button, #rallies button", HIDING_THE_FRAME) == []


def test_a_phone_shows_the_jumps_with_their_numbers_and_cuts_no_text_off(visit, full_page):
    page = visit(full_page, size=(390, 844))
    for button in page.locator("#jumps button:last-child").all():
        page.keyboard.press("Home")
        button.click()
        expect(button).to_be_in_viewport(ratio=1)
        deck, numbers, jumps = (
            page.locator(name).bounding_box() for name in ("#deck", "#agent table", "#jumps")
        )
        assert deck["y"] + deck["height"] <= numbers["y"] <= jumps["y"] - numbers["height"]
        cut = "all => all.filter(e => e.scrollHeight > e.clientHeight + 1).map(e => e.outerHTML)"
        assert page.eval_on_selector_all(".remark, .line, #hidden-title, #now", cut) == []


def test_repeated_clicks_at_one_spot_reach_the_same_button(visit, full_page):
    page = visit(full_page, size=(390, 844))
    page.locator("#strayed button").last.click()
    spot, start = page.locator("#strayed button").last.bounding_box(), step_of(page)
    for step in [t for t in marked(page, "strayed") if t > start][:6]:
        page.mouse.click(spot["x"] + 3, spot["y"] + 3)
        assert step_of(page) == step


def test_play_pause_and_scrub(visit, full_page):
    page = visit(full_page)
    go(page, END - 3)
    page.keyboard.press("Space")
    expect(page.locator("#step")).to_have_text("the end")
    assert page.inner_text("#play") == "Play" and page.url.endswith(f"#step={END}")
    page.click("#play")  # A pause that came too late.
    assert step_of(page) == END and "press Home" in page.inner_text("#notice")
    page.keyboard.press("Home")
    page.click("#play")
    assert page.inner_text("#play") == "Pause" and step_of(page) < END - 3
    page.click("#play")
    for jump in ("n", "End", "ArrowLeft"):
        assert page.inner_text("#play") == "Play"
        page.click("#play")
        page.keyboard.press(jump)
    assert page.inner_text("#play") == "Play"


def test_space_plays_whatever_was_clicked_and_enter_presses_it(visit, full_page):
    page = visit(full_page)
    for control in ("#points button >> nth=1", "#back", "#rule button", "#tree summary", "#play"):
        page.locator(control).first.click()
        page.keyboard.press("Home")
        page.keyboard.down("Space")
        page.keyboard.down("Space")  # It is held.
        page.keyboard.up("Space")
        assert page.inner_text("#play") == "Pause"
        page.keyboard.press("Space")
        assert page.inner_text("#play") == "Play"
    go(page, 0)
    page.focus("#forward")
    page.keyboard.press("Enter")
    assert step_of(page) == 1


def test_the_focus_stays_in_the_tree(visit, full_page):
    page = visit(full_page, "#step=100")
    page.locator("#agent-tree summary").nth(1).focus()
    focus = page.evaluate(FOCUS)
    for key in [*["ArrowRight"] * 4, "n", "End"]:
        page.keyboard.press(key)
        assert page.evaluate(FOCUS)[0] == "agent-tree"
    page.evaluate("location.hash = 'step=100'")
    expect(page.locator("#step")).to_contain_text("step 100 ")
    assert page.evaluate(FOCUS) == focus
    was_open = page.evaluate("document.activeElement.parentNode.open")
    for key in ("Enter", "ArrowRight", "ArrowLeft"):
        page.keyboard.press(key)
    assert page.evaluate("document.activeElement.parentNode.open") != was_open


@pytest.mark.parametrize("width", [1280, 320])
def test_a_click_on_a_mark_lands_on_its_step(visit, full_page, noisy_rows, width):
    page = visit(full_page, size=(width, 900))
    assert marked(page, "lost") == np.flatnonzero(noisy_rows["reward"] < 0).tolist()
    page.locator("#curve").evaluate("curve => curve.scrollIntoView({ block: 'center' })")
    for kind in ("lost", "key"):
        steps, lane = marked(page, kind), page.locator(f"#curve .{kind}").bounding_box()
        whole = page.locator("#curve").bounding_box()
        for step, off in zip(steps, [-3, 3, 0, 2, -2], strict=False):
            x = whole["x"] + whole["width"] * step / END
            page.mouse.click(x + off, lane["y"] + lane["height"] / 2)
            assert step_of(page) == step


def test_the_address_keeps_the_step(visit, full_page):
    page = visit(full_page)
    go(page, 40)
    page.keyboard.press("End")
    moves = (page.reload, END), (page.go_back, 40), (lambda: page.goto(page.url[:-1]), 4)
    for move, step in moves:
        move()
        expect(page.locator("#frame")).to_have_attribute("data-shows", str(step))
        assert step_of(page) == step and page.url.endswith(f"#step={step}")


@pytest.mark.slow
@pytest.mark.parametrize("held", [True, False])
def test_the_address_follows_more_moves_than_the_browser_allows_calls(visit, full_page, held):
    """Chromium ignores history calls past 200 in ten seconds."""
    page = visit(full_page, "#step=1")
    press = """([keys, repeat]) => [...keys].forEach((key, i) => {
      document.dispatchEvent(new KeyboardEvent("keydown", { key, repeat: repeat && i > 0 }));
      if (repeat && i < keys.length - 1) return;
      document.dispatchEvent(new KeyboardEvent("keyup", { key }));
    })"""
    page.evaluate(press, ["s" * 120 + "a" * 100, held])
    step = [t for t in marked(page, "strayed") if t > 1][19]
    assert step_of(page) == step
    expect(page).to_have_url(re.compile(f"#step={step}$"))
    if held:
        page.go_back()
        expect(page.locator("#scrub")).to_have_value("1")


def test_a_damaged_address_is_reported(visit, full_page):
    page = visit(full_page, "#step=12x")
    assert "“#step=12x” does not name a step" in page.inner_text("#notice")
    cases = dict.fromkeys(("step=", "step=-5", "step=1.5", "stp=3", "step=<b>"), (0, "not name"))
    cases |= {"step=261": (END, "past"), f"step={'9' * 400}": (END, "past"), "step%3D7": (7, "")}
    for address, (step, words) in cases.items():
        page.evaluate("address => location.hash = address", address)
        expect(page.locator("#notice")).to_contain_text(address[:4] if words else "")
        expect(page.locator("#scrub")).to_have_value(str(step))
        assert words in page.inner_text("#notice") and bool(words) == bool(
            page.inner_text("#notice")
        )
        page.keyboard.press("ArrowLeft")
        assert page.inner_text("#notice") == ""
    page.keyboard.press("p")
    assert page.inner_text("#notice") == "There is no earlier point."
