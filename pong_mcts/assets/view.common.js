"use strict";
// The page's data, and the small helpers that all parts of the script share.

const $ = (selector, within = document) => within.querySelector(selector);
const $$ = (selector) => document.querySelectorAll(selector);
const data = JSON.parse($("#data").textContent);
const last = data.actions.length - 1;
const end = last + 1; // The result has a place on the timeline, but no row.
const opinions = ["recorded", "agent"].filter((role) => data[role]);

// Children that are strings become text nodes, so a user's text is never read as HTML.
function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Gives a paragraph room for the longest of its texts, so that none is cut off and nothing moves.
// The spare words allow for a shorter text that wraps worse.
function reserve(paragraph, texts) {
  const longest = texts.reduce((a, b) => (b.length > a.length ? b : a), "");
  paragraph.dataset.longest = `${longest} ${longest.slice(0, 12 + longest.length / 10)}`;
}

const fromTemplate = (id) => $(id).content.firstElementChild.cloneNode(true);
const whole = (number) => number.toLocaleString("en-US");
const signed = (number) => (number > 0 ? `+${number}` : `${number}`);
const arrow = (action) => ({ up: "▲", down: "▼", stay: "•" })[data.moves[action]];

// Python sends fractions as whole thousandths, and null for a number that is not known.
function decimal(thousandths) {
  if (thousandths == null) return "–";
  return Math.abs(thousandths) < 1e5 ? (thousandths / 1000).toFixed(3) : (thousandths / 1000).toPrecision(3);
}

// The actions that an opinion would choose at step t. There are several if they tie.
const choices = (opinion, t) => [...data.actionNames.keys()].filter((a) => (opinion.best[t] >> a) & 1);

// The steps worth finding. `keys` go to the previous and the next, `short` is the name on a
// narrow screen, and `one` is for messages.
const landmarks = [
  { id: "points", keys: "pn", name: "Point", short: "Point", one: "point" },
  { id: "lost", keys: "kl", name: "Lost point", short: "Lost point", one: "lost point" },
  { id: "disagreements", keys: "df", name: "Agent disagrees", short: "Disagreement", one: "disagreement" },
  { id: "key", keys: "cv", name: "Key step before a lost point", short: "Key step", one: "key step before a lost point" },
  { id: "strayed", keys: "as", name: "Not the search's choice", short: "Exploration", one: "action that was not the search's choice" },
  { id: "overruled", keys: "io", name: "Search overruled the prior", short: "Overruled", one: "step where the search overruled the prior" },
].filter(({ id }) => data.marks[id]);

const DEFAULT_RULE = "disagreements";
let rule = DEFAULT_RULE; // The marks that the reader counts as disagreements.
const stepsOf = (id) => data.marks[id === "disagreements" ? rule : id];
const overruledSteps = new Set(data.marks.overruled);
const nearest = (steps, to) => steps.reduce((a, b) => (Math.abs(b - to) < Math.abs(a - to) ? b : a), Infinity);

function announce(text) {
  $("#notice").textContent = text;
}
