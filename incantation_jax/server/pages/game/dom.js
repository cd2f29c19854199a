// Text reaches the page only as textContent or value, never as markup.
// A widget joins these modules into one, so no two of them may share a top-level name.
export const make = (tag, properties) => Object.assign(document.createElement(tag), properties);

export const finder = (root) => (selector, within = root) => within.querySelector(selector);

export function saveAs(name, blob) {
  const link = make("a", { download: name, href: URL.createObjectURL(blob) });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

// Fills a menu that acts when one of its `choices`, each a label and a value, is picked.
export function menu(select, title, choices, choose) {
  select.replaceChildren(new Option(title, ""), ...choices.map((each) => new Option(...each)));
  select.hidden = !choices.length;
  select.onchange = () => {
    choose(select.value);
    select.value = "";
    select.closest("main").focus({ preventScroll: true });
  };
}
