// One entity's controls: a box for its phrase, its actions, and its keys.
import { finder, make } from "./dom.js";
import { KEYS, keyName, sideOf } from "./keys.js";

export function entityPanel(root, model, entity, index, { stand, keys }) {
  const $ = finder(root);
  const section = $("template").content.firstElementChild.cloneNode(true);
  const box = $("form input", section);
  section.dataset.entity = $("h2", section).textContent = entity;
  box.onfocus = () => box.select();
  box.placeholder = box.ariaLabel = `What does ${entity} do?`;
  $("form", section).onsubmit = (event) => {
    event.preventDefault();
    stand(entity, box.value);
    root.focus({ preventScroll: true }); // So that the keys steer again.
  };

  // An action with a way to go, such as "Jump to the left", is typed or made of two keys.
  const all = Object.values(model.vocabulary).flat();
  const isPlain = (action) => !all.some((other) => [" to the ", " while "].some((way) => action.startsWith(other + way)));
  const own = model.vocabulary[entity].filter(isPlain);
  const rank = (action) => ({ left: 0, right: 1 })[sideOf(action)] ?? 2;
  const keyed = own.filter((each) => ![model.neutral, model.fallen].includes(each)).sort((a, b) => rank(a) - rank(b));
  const codes = KEYS[index] ?? [];
  const hints = new Map();
  for (const action of new Set([...own, ...all.filter(isPlain)])) {
    const button = make("button", { textContent: action, value: action, onclick: () => stand(entity, action) });
    const code = codes[keyed.indexOf(action)];
    button.classList.toggle("untrained", !own.includes(action));
    if (code) hints.set(code, button.appendChild(make("kbd", { textContent: keyName(code) })));
    $(".actions", section).append(button);
  }
  codes.forEach((code, place) => {
    const phrase = make("input", { type: "text", value: keyed[place] ?? "", maxLength: 200 });
    const row = make("label", { className: "row" });
    phrase.oninput = () => hints.get(code)?.remove();
    row.append(make("kbd", { textContent: keyName(code) }), phrase);
    $("details", section).append(row);
    keys.bind(code, entity, phrase);
  });
  return section;
}
