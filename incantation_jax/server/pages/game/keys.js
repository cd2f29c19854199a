// Steering by held keys. Of an entity's keys, the latest that is still down steers.
const SHORTEST_PRESS_MS = 500; // Long enough for a tap to show a whole action.
const ARROWS = { ArrowLeft: "←", ArrowRight: "→", ArrowUp: "↑", ArrowDown: "↓" };

// By their place on the keyboard: left, right, and then the entity's other actions.
export const KEYS = [
  ["KeyA", "KeyD", "KeyW", "KeyS", "KeyQ", "KeyE", "KeyR", "KeyF"],
  ["ArrowLeft", "ArrowRight", "ArrowUp", "ArrowDown", "KeyO", "KeyP", "KeyK", "KeyL"],
  ["Digit1", "Digit2", "Digit3", "Digit4", "Digit5", "Digit6", "Digit7", "Digit8"],
];
export const keyName = (code) => ARROWS[code] ?? code.at(-1);
export const sideOf = (action) => action.toLowerCase().match(/^(?:move )?(left|right)$/)?.[1];

// `order(entity, phrase)` is called without a phrase when the last of an entity's keys is let go.
export function keyboard(target, order, isAction) {
  const bindings = new Map(); // A key's code, to its entity and the box that holds its phrase.
  const held = new Map(); // Each key that is down, oldest first.

  // A side and an action, held together, make one order where the model knows it.
  function steering(entity) {
    const phrases = [...held.values()].filter((each) => each.entity === entity).map((each) => each.phrase);
    const both = `${phrases.findLast((each) => !sideOf(each))} to the ${phrases.map(sideOf).findLast(Boolean)}`;
    return isAction(both) ? both : phrases.at(-1);
  }

  function release(press, code) {
    setTimeout(() => {
      if (held.get(code) !== press) return;
      const before = steering(press.entity);
      held.delete(code);
      if (steering(press.entity) !== before) order(press.entity, steering(press.entity));
    }, press.at + SHORTEST_PRESS_MS - performance.now());
  }

  target.addEventListener("keydown", (event) => {
    const [source] = event.composedPath();
    if (event.key === "Escape") source.closest("main")?.focus({ preventScroll: true });
    const { entity, box } = bindings.get(event.code) ?? {};
    const busy = source.matches("input[type=text], select") || event.ctrlKey || event.metaKey || event.altKey;
    if (!box?.value || busy) return;
    event.preventDefault();
    if (event.repeat) return;
    held.delete(event.code);
    held.set(event.code, { entity, phrase: box.value, at: performance.now() });
    order(entity, steering(entity));
  });
  target.addEventListener("keyup", ({ code }) => held.has(code) && release(held.get(code), code));
  target.addEventListener("blur", () => held.forEach(release));

  return {
    bind: (code, entity, box) => bindings.set(code, { entity, box }),
    clear: () => [bindings, held].forEach((each) => each.clear()),
  };
}
