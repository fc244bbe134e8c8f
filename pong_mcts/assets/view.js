"use strict";
const $ = (selector) => document.querySelector(selector);
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
const data = JSON.parse($("#data").textContent);
const last = data.action.length - 1;
const end = data.finalFrame ? last + 1 : last; // The final frame has a place, but no row.
const STEPS_PER_SECOND = 15;
let step = 0;
let timer = null;

const stepsWhere = (test) => [...data.action.keys()].filter(test);
const choice = (t) => data.search_path?.[t][0];
// Steps worth finding. `keys` go to the previous and the next; `y` is where the timeline marks them.
const landmarks = {
  points: { name: "point", keys: "pn", steps: data.reward && stepsWhere((t) => data.reward[t]) },
  strayed: {
    name: "action that was not the search's choice",
    keys: "as",
    y: 0.45,
    steps: choice(0) >= 0 && stepsWhere((t) => data.action[t] !== choice(t)),
  },
  overruled: {
    name: "step where search overruled the prior",
    keys: "io",
    y: 0.62,
    steps: data.favourite && stepsWhere((t) => data.favourite[t] !== choice(t)),
  },
};

// Drawing

// Draws one picture of a column from its sheet, decoding that sheet on first use.
function painter(canvas) {
  const images = new Map();
  let wanted;
  function draw() {
    const { sheet, place, index } = wanted;
    if (!images.has(sheet)) images.set(sheet, make("img", { onload: draw, src: sheet }));
    if (!images.get(sheet).complete) return;
    canvas.getContext("2d").drawImage(images.get(sheet), 0, -place * canvas.height);
    canvas.dataset.shows = index;
  }
  return (sheets, place, index = place) => {
    wanted = { sheet: sheets[Math.floor(place / data.sheet)], place: place % data.sheet, index };
    draw();
  };
}
const drawFrame = painter($("#frame"));
const drawHidden = painter($("#hidden"));

function remarks(t) {
  const [chosen, favourite] = [choice(t), data.favourite?.[t]].map((a) => data.actionNames[a]);
  const said = [];
  if (chosen && choice(t) !== data.action[t]) said.push(`The search chose ${chosen}.`);
  if (favourite && favourite !== chosen) said.push(`It overruled the prior's ${favourite}.`);
  return said.join(" ").replace(/^It/, "The search");
}

function showRow(t) {
  $("#action").textContent = data.actionNames[data.action[t]];
  $("#remark").textContent = remarks(t);
  $("#reward").textContent = { 1: "+1", 0: "0" }[data.reward?.[t]] ?? data.reward?.[t];
  $("#value").textContent = data.root_value?.[t].toFixed(2);
  $("#line").textContent = data.search_path?.[t].map((a) => data.actionNames[a]).join(" → ");
  const counts = data.visit_counts?.[t] ?? [];
  const total = Math.max(1, counts.reduce((a, b) => a + b, 0));
  const bars = counts.map((visits, action) => {
    const row = make("div");
    row.append(
      make("span", { textContent: data.actionNames[action] }),
      make("i", { style: `width: ${(100 * visits) / total}%` }),
      make("span", { textContent: visits }),
    );
    return row;
  });
  $("#visits").replaceChildren(...bars);
}

function showHidden(t) {
  const index = Math.floor(t / data.hiddenStride);
  $("#hidden-title").textContent = `Hidden state at step ${index * data.hiddenStride}: 64 maps of 6x6`;
  drawHidden(data.hidden_state, index);
}

// The branches below node `parent`, the most visited first. That line starts unfolded.
function branches(nodes, parent, open) {
  const children = [...nodes.keys()].filter((node) => nodes[node][0] === parent);
  return children.sort((a, b) => nodes[b][2] - nodes[a][2]).map((node, rank) => {
    const [, action, visits, value] = nodes[node];
    const label = [
      make("i", { style: `width: ${(120 * visits) / nodes[0][2]}px` }),
      `${data.actionNames[action]}: ${visits} visit${visits > 1 ? "s" : ""}, value ${(value / 1000).toFixed(3)}`,
    ];
    const item = make("li");
    if (visits === 1) {
      item.append(...label);
      return item;
    }
    const fold = item.appendChild(make("details", { open: open && rank === 0 }));
    fold.appendChild(make("summary")).append(...label);
    fold.appendChild(make("ul")).append(...branches(nodes, node, fold.open));
    return item;
  });
}

function showTree(t) {
  const index = Math.floor(t / data.treeStride);
  $("#tree-title").textContent = `The search's tree at step ${index * data.treeStride}`;
  $("#tree").replaceChildren(...branches(data.trees[index], 0, true));
}

function drawTimeline() {
  const ticks = (steps, y, length) => (steps || []).map((t) => `M${t} ${y}v${length}`).join("");
  const points = (sign) => stepsWhere((t) => data.reward?.[t] * sign > 0);
  const paths = {
    zero: `M0 0H${end}`,
    won: ticks(points(1), -1.1, 0.3),
    lost: ticks(points(-1), 1.1, -0.3),
    value: (data.root_value ?? []).map((v, t) => `${t ? "L" : "M"}${t} ${-v}`).join(""),
  };
  for (const [name, { steps, y }] of Object.entries(landmarks)) if (y) paths[name] = ticks(steps, y, 0.14);
  for (const [name, path] of Object.entries(paths)) $(`#curve .${name}`).setAttribute("d", path);
  $("#curve").setAttribute("viewBox", `0 -1.1 ${Math.max(end, 1)} 2.2`);
}

function show(to) {
  step = Math.max(0, Math.min(end, to));
  const final = step > last;
  $("#scrub").value = step;
  $("#step").textContent = final ? "the end" : `step ${step} of ${last}`;
  $("#cursor").setAttribute("d", `M${step} -1.1V1.1`);
  $("#frame-title").textContent = final ? "The final frame, after the last action" : "Observation";
  $("#verdict").style.visibility = final ? "hidden" : "";
  if (final) return drawFrame([data.finalFrame], 0, step);
  drawFrame(data.observation, step);
  showRow(step);
  if (data.hidden_state) showHidden(step);
  if (data.trees) showTree(step);
}

// Moving

// Browsers limit how often an address may change, so it follows a moment later.
let addressTimer = null;
function keepAddress() {
  clearTimeout(addressTimer);
  addressTimer = null;
  history.replaceState(null, "", `#step=${step}`);
}

function slide(to) {
  show(to);
  addressTimer ??= setTimeout(keepAddress, 400);
}

function setPlaying(playing) {
  clearInterval(timer);
  if (playing && step === end) show(0);
  timer = playing ? setInterval(advance, 1000 / STEPS_PER_SECOND) : null;
  $("#play").textContent = playing ? "Pause" : "Play";
}

function advance() {
  slide(step + 1);
  if (step === end) stopAt(end);
}

function stopAt(to) {
  setPlaying(false);
  show(to);
  keepAddress();
}

// Unlike a step, a jump is one entry of the browser's history, which Back undoes.
function jump(to = step) {
  stopAt(step);
  if (to !== step) history.pushState(null, "");
  stopAt(to);
}

function followAddress() {
  clearTimeout(addressTimer);
  addressTimer = null;
  setPlaying(false);
  show(Number(location.hash.match(/^#(?:step=)?(\d+)$/)?.[1] ?? 0));
}

const togglePlay = () => (timer ? stopAt(step) : setPlaying(true));
const keys = {
  " ": togglePlay,
  arrowleft: (stride) => stopAt(step - stride),
  arrowright: (stride) => stopAt(step + stride),
  home: () => jump(0),
  end: () => jump(end),
};

function addJumps(id, { name, steps, keys: [backKey, nextKey] }) {
  const row = Object.assign($("#jump").content.firstElementChild.cloneNode(true), { id });
  const [back, next, label] = row.children;
  keys[backKey] = () => jump(steps.findLast((t) => t < step));
  keys[nextKey] = () => jump(steps.find((t) => t > step));
  for (const [button, key, way] of [[back, backKey, "Previous"], [next, nextKey, "Next"]]) {
    const textContent = `${way} (${key.toUpperCase()})`;
    Object.assign(button, { textContent, ariaLabel: `${way} ${name}`, onclick: keys[key] });
    button.disabled = !steps.length;
  }
  label.textContent = `${name}: ${steps.length} in all`;
  $("#jumps").append(row);
}

document.title = $("#title").textContent = data.title;
$("#note").textContent = data.note;
for (const part of document.querySelectorAll("[data-needs]")) part.hidden = !data[part.dataset.needs];
for (const [id, kind] of Object.entries(landmarks)) if (kind.steps) addJumps(id, kind);
$("#scrub").max = end;
drawTimeline();

$("#play").onclick = togglePlay;
$("#back").onclick = () => stopAt(step - 1);
$("#forward").onclick = () => stopAt(step + 1);
$("#scrub").oninput = (event) => {
  setPlaying(false);
  slide(Number(event.target.value));
};
$("#scrub").onchange = keepAddress;
$("#curve").onclick = (event) => {
  const box = $("#curve").getBoundingClientRect();
  jump(Math.round((end * (event.clientX - box.left)) / box.width));
};
document.onkeydown = (event) => {
  const action = keys[event.key.toLowerCase()];
  const pressesControl = event.key === " " && event.target.matches("button, summary");
  if (!action || pressesControl || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action(event.shiftKey ? 10 : 1);
};
onhashchange = onpageshow = followAddress;
followAddress();
