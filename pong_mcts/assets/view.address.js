// Keeps the step and the rule for disagreements in the page's address, and reads them from there.

// Browsers drop or refuse history calls past a limit. Safari's is the lowest, 100 in 30 seconds.
// So calls spend an allowance that refills slowly, and one that must wait writes the latest step.
const address = (() => {
  const BURST = 20;
  const REFILL_MS = 400;
  let allowance = BURST;
  let counted = performance.now();
  let timer = null;
  let wanted = null; // The step that has yet to be written.
  let origin = null; // The step that a jump left, which the browser's Back returns to.

  function put(method, step) {
    const hash = `#step=${step}${rule === DEFAULT_RULE ? "" : `&rule=${rule}`}`;
    if (location.hash === hash) return;
    allowance -= 1;
    history[method](null, "", hash);
  }

  function cancel() {
    clearTimeout(timer);
    timer = wanted = origin = null;
  }

  function flush() {
    if (wanted === null) return;
    allowance = Math.min(BURST, allowance + (performance.now() - counted) / REFILL_MS);
    counted = performance.now();
    if (allowance < 1) {
      clearTimeout(timer);
      timer = setTimeout(flush, (1 - allowance) * REFILL_MS);
      return;
    }
    if (origin !== null) put("replaceState", origin);
    put(origin === null ? "replaceState" : "pushState", wanted);
    cancel();
  }

  // Writes the step soon, or at the next `flush`. `from` makes it a new entry of the history.
  function keep(step, from = null) {
    wanted = step;
    origin ??= from;
    timer ??= setTimeout(flush, REFILL_MS);
  }

  // The step and the rule that the address names, and what is wrong with it, if anything.
  function read() {
    cancel();
    // Mail and chat programs may escape the "=" and the "&".
    const hash = location.hash.replace(/%3D|%26/gi, decodeURIComponent);
    const [, text, named] = hash.match(/^(.*?)(?:&rule=(strong|otherActions|disagreements))?$/);
    return { ...readStep(text), rule: (data.agent && named) || DEFAULT_RULE };
  }

  function readStep(text) {
    if (!text) return { step: 0, problem: "" };
    const step = Number(text.match(/^#(?:step=)?(\d+)$/)?.[1]);
    if (step <= end) return { step, problem: "" };
    const quoted = `“${text.length > 40 ? `${text.slice(0, 40)}…` : text}”`;
    if (step > end) return { step: end, problem: `${quoted} is past the game's last step, ${last}, so this is the end.` };
    return { step: 0, problem: `${quoted} does not name a step, so this is step 0. Use #step=0 to #step=${last}.` };
  }

  return { keep, flush, read };
})();
