// What the page shows of one step: the frame, the actions, each opinion's table and the hidden state.

// Returns a function that draws one picture from a list of sprite sheets.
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

// The points won and lost before step t.
function scoreBefore(t) {
  const rewards = data.marks.points.filter((point) => point < t).map((point) => data.rewards[point]);
  const won = rewards.filter((reward) => reward > 0).length;
  return [won, rewards.length - won];
}

const result = (() => {
  if (!data.rewards) return { headline: "Result unknown", detail: `${whole(end)} steps, with no rewards recorded` };
  const total = data.rewards.reduce((a, b) => a + b, 0) / 1000;
  const outcome = !data.terminated ? "Cut off at" : data.rewards[last] > 0 ? "Won" : "Lost";
  return { headline: `${outcome} ${scoreBefore(end).join("–")}`, detail: `Return ${signed(total)} in ${whole(end)} steps` };
})();

const described = (action) => `${data.actionNames[action]} (${data.moves[action]})`;

function choiceText(opinion, t) {
  const best = choices(opinion, t);
  if (best.length === data.actionNames.length) return "any action";
  return best.length === 1 ? described(best[0]) : best.map((a) => data.actionNames[a]).join(" or ");
}

function showActions(t) {
  $("#action").textContent = described(data.actions[t]);
  $("#reward").textContent = data.rewards ? signed(data.rewards[t] / 1000) : "";
  if (!data.agent) return;
  const differs = stepsOf("disagreements").includes(t);
  const agrees = !data.marks.otherActions.includes(t);
  $("#verdict").textContent = differs ? "Agent disagrees" : agrees ? "Agent agrees" : "Agent's choice";
  $("#verdict").classList.toggle("differs", differs);
  $("#choice").textContent = choiceText(data.agent, t);
}

const nameOf = (action) => data.actionNames[action];

// Why the search chose `winner`, and not `loser`, the action with the highest prior.
function whatDecided(opinion, t, winner, loser) {
  const [more, fewer] = [winner, loser].map((action) => opinion.columns.visits[t][action]);
  if (opinion.rule !== "gumbel") {
    const q = opinion.columns.q?.[t];
    const values = q ? ` Their Q-values ended at ${decimal(q[winner])} and ${decimal(q[loser])}.` : "";
    return `Visits decided: ${nameOf(winner)} got ${more}, and ${nameOf(loser)} ${fewer}.${values}`;
  }
  const lead = opinion.halving?.[t];
  const figures = lead ? `, ${decimal(lead[0])} against ${decimal(lead[1])},` : "";
  const visits = `${fewer} visit${fewer === 1 ? "" : "s"} each`;
  const reason = `${nameOf(winner)}'s higher Q-value${figures} outweighed its lower prior`;
  if (more === fewer) return `They tied at ${visits}, and by Gumbel search's rule ${reason}.`;
  return `After ${visits}, ${reason}, so Gumbel search dropped ${nameOf(loser)} for good.`;
}

function remark(role, t) {
  const opinion = data[role];
  const [best, played] = [choices(opinion, t), data.actions[t]];
  const behaviour = data.behaviour?.[t] == null ? "" : `, with probability ${decimal(data.behaviour[t])}`;
  const said = [`It ${role === "agent" ? "would choose" : "chose"} ${choiceText(opinion, t)}.`];
  if (role === "agent" || !best.includes(played)) said.push(`The player took ${nameOf(played)}${behaviour}.`);
  if (isUnvisited(opinion, t, played)) said.push("The search never visited that action, so it has no Q-value.");
  const priors = opinion.columns.prior?.[t];
  const others = priors?.map((prior, action) => (action === best[0] ? -1 : prior));
  const top = others?.indexOf(Math.max(...others));
  if (opinion.rule && (role === "agent" ? priors[top] > priors[best[0]] : overruledSteps.has(t))) {
    said.push(`The search overruled the prior, which gave ${nameOf(top)} ${decimal(priors[top])} and ${nameOf(best[0])} ${decimal(priors[best[0]])}.`);
    said.push(whatDecided(opinion, t, best[0], top));
  }
  const point = role === "agent" && data.lostPoints.find(({ key }) => key === t);
  if (point) said.push(`This is the key step: the likeliest cause of the point that was lost at step ${point.step}.`);
  return said.join(" ");
}

const isUnvisited = (opinion, t, action) =>
  opinion.columns.q && opinion.columns.q[t]?.[action] == null && opinion.columns.visits?.[t]?.[action] === 0;

const LONGEST_LINE = 60; // Actions. The tree shows the rest.
function lineText(opinion, t) {
  const line = [...(opinion.lines?.[t] ?? "")];
  const rest = line.length > LONGEST_LINE ? ` and ${line.length - LONGEST_LINE} more` : "";
  return line.slice(0, LONGEST_LINE).map(nameOf).join(" → ") + rest;
}

// The lengths of a column's bars, from 0 to 1.
const asFractions = (row) => row.map((value) => value / 1000);
const asShares = (row) => row.map((value) => value / (row.reduce((a, b) => a + b, 0) || 1));
// These bars run from the row's lowest value, over a range of at least 0.1, so a near tie looks like one.
function asGaps(row) {
  const known = row.filter((value) => value != null);
  const [low, high] = [Math.min(...known), Math.max(...known)];
  return row.map((value) => (value == null ? 0 : 1 - (high - value) / Math.max(high - low, 100)));
}
const COLUMNS = {
  probability: { heading: "Probability", bars: asFractions },
  behaviour: { heading: "Behaviour model", bars: asFractions },
  prior: { heading: "Prior", bars: asFractions },
  visits: { heading: "Visit count", bars: asShares, text: (count) => count ?? "–" },
  q: { heading: "Q-value", bars: asGaps },
  advantage: { heading: "Advantage", bars: asGaps },
  output: { heading: "Network output", bars: asGaps },
};
// Any other column is one of the `details` of a user's agent.
const kindOf = (name) => (Object.hasOwn(COLUMNS, name) ? COLUMNS[name] : { heading: name, bars: asGaps });

function tableRows(opinion, t) {
  const rows = data.actionNames.map((name, action) => {
    const row = make("tr", {}, make("td", {}, make("i", { ariaHidden: true }, arrow(action)), name));
    row.classList.toggle("chosen", choices(opinion, t).includes(action));
    row.classList.toggle("played", action === data.actions[t]);
    return row;
  });
  for (const [name, column] of Object.entries(opinion.columns)) {
    const { bars, text = decimal } = kindOf(name);
    const values = column[t] ?? rows.map(() => null);
    bars(values).forEach((length, action) => {
      const unvisited = name === "q" && isUnvisited(opinion, t, action);
      const content = unvisited ? make("small", {}, "unvisited") : text(values[action]);
      const cell = rows[action].appendChild(make("td", { className: name }, content));
      cell.style.setProperty("--bar", `${100 * length}%`);
    });
  }
  return rows;
}

function closingWords(role) {
  const count = (id) => `${whole(stepsOf(id).length)} of ${whole(end)} steps`;
  if (role === "agent") return `The agent disagreed at ${count("disagreements")}.`;
  const overruled = data.marks.overruled ? ` The search overruled the prior at ${count("overruled")}.` : "";
  return `The action was not the search's choice at ${count("strayed")}.${overruled}`;
}

// Adds an opinion's table to the page, and returns the function that shows a step in it.
function opinionPanel(role) {
  const opinion = data[role];
  const card = $("#opinions").appendChild(fromTemplate("#opinion"));
  card.id = role;
  card.classList.add(role);
  $("h2", card).title = $("h2", card).textContent = role === "agent" ? `Agent: ${opinion.name}` : "The recorded search";
  $(".about", card).textContent = `Its choice is in bold, and the recorded action has an outline. ${opinion.note}`;
  $("thead tr", card).append(...Object.keys(opinion.columns).map((name) => make("th", {}, kindOf(name).heading)));
  $(".value span", card).textContent = opinion.valueName;
  $(".value", card).hidden = !opinion.values;
  $(".line", card).hidden = !opinion.lines;
  reserve($(".remark", card), data.actions.map((_, t) => remark(role, t)));
  reserve($(".line", card), data.actions.map((_, t) => `Principal variation ${lineText(opinion, t)}`));
  $(".at-end strong", card).textContent = result.headline;
  return (t) => {
    if (t === end) return ($(".at-end p", card).textContent = closingWords(role));
    $("tbody", card).replaceChildren(...tableRows(opinion, t));
    $(".value b", card).textContent = decimal(opinion.values?.[t]);
    $(".line b", card).textContent = lineText(opinion, t);
    $(".remark span", card).textContent = remark(role, t);
  };
}
const opinionPanels = opinions.map(opinionPanel);

function hiddenStateText(t) {
  const { missing, stride } = data.hidden;
  if (missing) return missing;
  if (t === end) return "";
  const kept = t - (t % stride);
  const picture = `The player's hidden state at step ${kept}: 64 feature maps of 6×6, brighter where larger.`;
  return kept === t ? picture : `${picture} To stay small, the page keeps one in every ${stride}, and leaves out that of step ${t}.`;
}

function showPanels(t) {
  document.body.classList.toggle("over", t === end);
  $("#step").textContent = t === end ? "the end" : `step ${t} of ${last}`;
  if (data.rewards) {
    const [won, lost] = scoreBefore(t);
    const point = data.rewards[t] && `The player ${data.rewards[t] > 0 ? "scores" : "concedes"}`;
    $("#score").textContent = point || `${won} won, ${lost} lost`;
  }
  if (t < end) {
    drawFrame(data.frames, t);
    showActions(t);
  } else if (data.finalFrame) drawFrame([data.finalFrame], 0, end);
  else drawFrame(data.frames, last, end);
  for (const show of opinionPanels) show(t);
  $("#hidden-title span").textContent = hiddenStateText(t);
  if (data.hidden.sheets && t < end) {
    $("#maps").classList.toggle("earlier", t % data.hidden.stride > 0);
    drawHidden(data.hidden.sheets, Math.floor(t / data.hidden.stride));
  }
}

document.title = $("#title").textContent = data.title;
$("#result").textContent = `${result.headline}.`;
$("#note").textContent = [`${result.detail}.`, ...data.notes].join(" ");
$("#ending strong").textContent = result.headline;
$("#ending p").textContent = `${result.detail}. This is the ${data.finalFrame ? "final" : "last recorded"} frame`
  + (data.rewards?.[last] ? ", which may not show the last point yet." : ".");
reserve($("#hidden-title"), [last, Math.max(0, last - 1)].map(hiddenStateText));
$("#maps").hidden = !data.hidden.sheets;
for (const part of $$("[data-needs]")) part.hidden = !data[part.dataset.needs];
