// The search trees: each node's visit count, prior and Q-value, with the principal variation first.

// The root of a tree that `pack_trees` wrote. A path names a node by its actions, such as "204".
function unpackTree(text) {
  const bytes = new DataView(Uint8Array.from(atob(text), (c) => c.charCodeAt(0)).buffer);
  const nodes = [{ path: "", visits: 1, children: [] }];
  for (let at = 0; at < bytes.byteLength; at += 8) {
    const edge = bytes.getUint16(at, true);
    const [parent, action] = [nodes[Math.floor(edge / 6)], edge % 6];
    const numbers = { prior: bytes.getUint16(at + 2, true) / 65535, q: bytes.getFloat32(at + 4, true) };
    nodes.push({ parent, action, path: parent.path + action, visits: 1, children: [], ...numbers });
    parent.children.push(nodes.at(-1));
  }
  for (const node of nodes.slice(1).reverse()) node.parent.visits += node.visits;
  return nodes[0];
}

// Adds an opinion's tree to the page, and returns the function that shows a step in it.
function treePanel(role) {
  const opinion = data[role];
  const card = $("#opinions").appendChild(fromTemplate("#tree-card"));
  const [title, box, about] = card.children;
  const carried = Object.keys(opinion.trees).map(Number);
  const folds = new Map(); // Whether the reader opened or closed a path. It holds from step to step.
  let focusPath = null; // The node that the reader last focused, which a later tree may lack.
  let standIn = null; // What has the focus in that node's place.
  card.classList.add(role);
  box.id = role === opinions[0] ? "tree" : "agent-tree";
  if (carried.length <= last) {
    about.textContent = `${whole(carried.length)} of the ${whole(end)} steps carry a tree. Points and the steps before lost ones come first, then the marked steps.`;
  }

  function cells(tag, className, texts) {
    const names = ["action", "visits", "prior", "q"];
    return make(tag, { className }, ...texts.map((text, i) => make("span", { className: names[i] }, text)));
  }

  function branches(parent, line, total) {
    const onLine = (node) => line.startsWith(node.path);
    const order = (a, b) => onLine(b) - onLine(a) || b.visits - a.visits || b.prior - a.prior;
    return make("ul", {}, ...parent.children.sort(order).map((node) => {
      const texts = [data.actionNames[node.action], node.visits, node.prior.toFixed(3), node.q.toFixed(3)];
      const row = cells(node.children.length ? "summary" : "div", onLine(node) ? "node on-line" : "node", texts);
      row.dataset.path = node.path;
      row.style.setProperty("--bar", `${(100 * node.visits) / total}%`);
      if (!node.children.length) return make("li", {}, Object.assign(row, { tabIndex: -1 }));
      // A tree may have 10,000 nodes, so a branch is drawn only when it is opened.
      const fold = make("details", {}, row);
      const fill = () => fold.children.length > 1 || fold.append(branches(node, line, total));
      const holdsFocus = focusPath !== node.path && focusPath?.startsWith(node.path);
      fold.open = holdsFocus || (folds.get(node.path) ?? (onLine(node) && node.path.length < 3));
      if (fold.open) fill();
      row.onclick = () => {
        folds.set(node.path, !fold.open);
        fill();
      };
      return make("li", {}, fold);
    }));
  }

  function contents(t) {
    if (t === end) return [make("p", {}, "The game is over. No action follows, so there was no search.")];
    if (!opinion.trees[t]) {
      const to = nearest(carried, t);
      const button = make("button", { onclick: () => jump(to) }, `Go to step ${to}, which has one`);
      return [make("p", {}, `The page has no room for the tree of step ${t}.`, carried.length ? button : "")];
    }
    const root = unpackTree(opinion.trees[t]);
    const head = cells("div", "node head", ["Action", "Visits", "Prior", "Q-value"]);
    return [head, branches(root, opinion.lines[t], root.visits - 1)];
  }

  // The focused node, or else its closest ancestor in this tree, or else the tree itself.
  function refocus() {
    let path = focusPath ?? "";
    while (path && !$(`[data-path="${path}"]`, box)) path = path.slice(0, -1);
    standIn = path ? $(`[data-path="${path}"]`, box) : box;
    standIn.focus({ preventScroll: true });
  }

  box.onpointerdown = () => pause(); // Or the node would be replaced before the click ends.
  return (t) => {
    const focused = box.contains(document.activeElement) && document.activeElement;
    if (!focused) standIn = focusPath = null;
    else if (focused !== standIn) focusPath = focused.dataset.path ?? null;
    const name = role === "agent" ? "The agent's search tree" : "The recorded search tree";
    box.ariaLabel = title.textContent = t === end ? name : `${name} at step ${t}`;
    box.replaceChildren(...contents(t));
    if (focused) refocus();
  };
}

const treePanels = opinions.filter((role) => data[role].trees).map(treePanel);
// The hidden state fills the free cell of the two-column grid, if there is one.
if (data.hidden.sheets && $("#opinions").children.length % 2) $("#opinions").append($("#hidden-card"));
