"""Reading and driving the game page."""

import json
import re

import numpy as np
from playwright.sync_api import expect

PIXELS = "c => [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data].join()"


def picture(page, canvas, index, side):
    expect(page.locator(canvas)).to_have_attribute("data-shows", str(index))
    pixels = np.array(page.eval_on_selector(canvas, PIXELS).split(","), int)
    return pixels.reshape(side, side, 4)[..., :3]


def go(page, step):
    page.fill("#scrub", str(step))


def step_of(page):
    return int(page.input_value("#scrub"))


def table(page, role):
    """An opinion's columns by their headings. A cell without a number becomes NaN."""
    read = "t => [...t.rows].map(row => [...row.cells].map(cell => cell.innerText))"
    _, *columns = zip(*page.eval_on_selector(f"#{role} table", read), strict=True)
    return {
        heading: np.array([re.sub("\N{EN DASH}|unvisited", "nan", text) for text in cells], float)
        for heading, *cells in columns
    }


def marked(page, kind):
    """The steps that have a mark of this kind on the timeline."""
    path = page.get_attribute(f"#curve .{kind}", "d")
    return [int(step) for step in re.findall(r"M(\d+)", path)]


def data_of(path):
    """The data in a page's file, for tests that need no browser."""
    return json.loads(re.search(r'application/json">(.*?)</script>', path.read_text("utf-8"))[1])
