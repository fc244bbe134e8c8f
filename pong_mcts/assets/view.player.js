// Moving through the game: playback, buttons, keys and jumps.

const STEPS_PER_SECOND = 15;
let step = null;
let timer = null;
let keyIsHeld = false;

function render() {
  $("#scrub").value = step;
  for (const button of $$("#rule button")) button.ariaPressed = button.value === rule;
  showPanels(step);
  for (const show of [timeline.show, rallies.show, ...treePanels]) show(step);
  for (const { id } of landmarks) {
    const [place, count] = [stepsOf(id).indexOf(step) + 1, whole(stepsOf(id).length)];
    $(`#${id} small`).textContent = place ? `${whole(place)} of ${count}` : `${count} in all`;
    for (const button of $$(`#${id} button`)) button.disabled = !stepsOf(id).length;
  }
}

function show(to) {
  announce("");
  to = Math.max(0, Math.min(end, to));
  if (to === step) return;
  step = to;
  render();
}

// A move among many in quick succession, which the address follows a moment later.
function slide(to) {
  show(to);
  address.keep(step);
}

function pause() {
  clearInterval(timer);
  timer = null;
  $("#play").textContent = "Play";
  if (!keyIsHeld) address.flush();
}

function play() {
  // It does not start again: a press of Pause that comes a moment late would lose the reader's place.
  if (step === end) return announce("The game is over. To watch it again, press Home or move the slider back.");
  slide(step);
  timer = setInterval(() => (step + 1 < end ? slide(step + 1) : stopAt(end)), 1000 / STEPS_PER_SECOND);
  $("#play").textContent = "Pause";
}

function stopAt(to) {
  slide(to);
  pause();
}

// Unlike a step, a jump is an entry of the browser's history, which Back undoes. A held key is one jump.
function jump(to) {
  address.keep(step, keyIsHeld ? null : step);
  stopAt(to);
}

function followAddress() {
  const named = address.read();
  pause();
  show(named.step);
  if (named.rule !== rule) setRule(named.rule);
  announce(named.problem);
}

function setRule(to) {
  rule = to;
  timeline.draw();
  rallies.draw();
  render();
}

const togglePlay = () => (timer ? pause() : play());
const keys = {
  " ": () => keyIsHeld || togglePlay(),
  arrowleft: (stride) => stopAt(step - stride),
  arrowright: (stride) => stopAt(step + stride),
  home: () => jump(0),
  end: () => jump(end),
};

function addJumps({ id, name, short, one, keys: [backKey, nextKey] }) {
  const row = Object.assign(fromTemplate("#jump"), { id, className: id });
  const [, back, next] = row.children;
  function jumpOrSay(to, side) {
    if (to !== undefined) return jump(to);
    pause();
    announce(`There is no ${side} ${one}.`);
  }
  keys[backKey] = () => jumpOrSay(stepsOf(id).findLast((t) => t < step), "earlier");
  keys[nextKey] = () => jumpOrSay(stepsOf(id).find((t) => t > step), "later");
  for (const [button, key, way] of [[back, backKey, "Previous"], [next, nextKey, "Next"]]) {
    Object.assign(button, { ariaLabel: `${way} ${one}`, onclick: keys[key] });
    button.append(make("i", {}, `${way} `), make("kbd", {}, key.toUpperCase()));
  }
  $("b", row).textContent = name;
  $("b + b", row).textContent = short;
  $("#jumps").append(row);
}

landmarks.forEach(addJumps);
$("#scrub").max = end;
$("#play").onclick = togglePlay;
$("#back").onclick = () => stopAt(step - 1);
$("#forward").onclick = () => stopAt(step + 1);
$("#scrub").oninput = (event) => {
  const to = Number(event.target.value);
  if (timer) pause();
  slide(to);
};
$("#scrub").onpointerdown = pause; // Or playback would pull the slider from under the finger.
$("#scrub").onchange = address.flush;
$("#timeline").onclick = (event) => jump(timeline.stepAt(event));
for (const button of $$("#rule button")) {
  button.onclick = () => {
    setRule(button.value);
    address.keep(step);
    address.flush();
  };
}

// Space always plays or pauses, whatever has the focus. Enter presses a button.
document.onkeydown = (event) => {
  const action = keys[event.key.toLowerCase()];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  keyIsHeld = event.repeat;
  action(event.shiftKey ? 10 : 1);
  keyIsHeld = false;
};
document.onkeyup = (event) => {
  if (event.key === " ") event.preventDefault(); // Firefox presses the focused button now.
  address.flush();
};
// `popstate` also comes when the reader edits the address.
onpopstate = onpageshow = followAddress;
followAddress();
