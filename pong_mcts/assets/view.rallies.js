// The steps before each lost point, with the recorded moves above the agent's.

const rallies = (() => {
  const points = data.lostPoints ?? [];
  const width = Math.max(0, ...points.map(({ first, step }) => step - first + 1));
  const cells = new Map();
  let current = null;

  function cell(t, key) {
    const best = choices(data.agent, t);
    const chosen = best.find((a) => data.moves[a] === data.moves[data.actions[t]]) ?? best[0];
    const title = `Step ${t}: recorded ${described(data.actions[t])}, agent ${choiceText(data.agent, t)}`;
    const moves = [data.actions[t], chosen].map((action) => make("i", {}, arrow(action)));
    cells.set(t, make("span", { title, className: t === key ? "key" : "", onclick: () => jump(t) }, ...moves));
    return cells.get(t);
  }

  function item({ first, key, step }) {
    const steps = Array.from({ length: width }, (_, i) => step - width + 1 + i);
    const link = (to, text) => make("button", { onclick: () => jump(to) }, text);
    return make(
      "li",
      {},
      link(step, `${scoreBefore(step + 1).join("–")} at step ${step}`),
      key === null ? "" : link(key, `key step ${key}`),
      make("div", { className: "strip" }, ...steps.map((t) => (t < first ? make("span") : cell(t, key)))),
    );
  }

  function draw() {
    const differing = new Set(stepsOf("disagreements"));
    for (const [t, element] of cells) element.classList.toggle("differs", differing.has(t));
  }

  function show(t) {
    current?.classList.remove("current");
    current = cells.get(t);
    current?.classList.add("current");
  }

  const which = data.agent?.values
    ? "the one after which the agent's value falls the most"
    : "the first of the longest unbroken run";
  $("#about-key").hidden = !data.marks.key;
  $("#about-key").textContent = "A key step is a guess at the mistake that lost a point. Among the steps just before "
    + `that point at which the agent would move the paddle differently, it is ${which}.`;
  $("#rallies").hidden = !points.length;
  $("#rallies ol").append(...points.map(item));
  draw();
  return { draw, show };
})();
