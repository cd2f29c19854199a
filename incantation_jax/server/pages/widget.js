// The game as a notebook's widget. It asks the kernel for what is new, since Colab passes on only answers.
import { mount } from "./game/mount.js";

const POLL_MS = 40;
const LARGEST_UPLOAD = 7 * 2 ** 20; // Jupyter's server closes a socket that carries 10 MB.

function kernelLink(model) {
  const asked = new Map();
  let view, hear, closed, timer;
  let count = 0;
  const say = (message, buffers = []) => model.send({ view, ...message }, undefined, buffers);

  function answered(message, buffers) {
    if (message.view !== view) return;
    for (const [index, item] of message.items.entries()) {
      const { buffer, byteOffset, byteLength } = buffers[index];
      const bytes = new Uint8Array(buffer, byteOffset, byteLength);
      if (item.closed) return closed(item);
      if (!("answer" in item)) hear(item.text ?? bytes);
      else if (item.error) asked.get(item.answer).reject(new Error(item.error));
      else asked.get(item.answer).resolve(new Blob([bytes]));
      asked.delete(item.answer);
    }
    timer = setTimeout(() => say({}), POLL_MS);
  }
  const ask = (kind, buffers) => new Promise((resolve, reject) => {
    asked.set(++count, { resolve, reject });
    say({ ask: count, kind }, buffers);
  });
  model.on("msg:custom", answered);

  return {
    open(...listeners) {
      [hear, closed] = listeners;
      view = String(crypto.getRandomValues(new Uint32Array(2)));
      say({ open: true });
    },
    send: (text) => say({ text }),
    async upload(_, file) {
      if (file.size > LARGEST_UPLOAD) throw new Error("In a notebook, an image may be 7 MB at most.");
      return ask("upload", [await file.arrayBuffer()]);
    },
    download: (_, kind) => ask(kind),
    leave() {
      clearTimeout(timer);
      model.off("msg:custom", answered);
      say({ leave: true });
    },
  };
}

function render({ model, el }) {
  const root = new DOMParser().parseFromString(model.get("page"), "text/html").querySelector("main");
  const host = el.appendChild(document.createElement("div"));
  const style = Object.assign(document.createElement("style"), { textContent: model.get("style_sheet") });
  host.attachShadow({ mode: "open" }).append(style, root);
  // A notebook has its own uses for these keys: "d" twice deletes the cell.
  host.dataset.lmSuppressShortcuts = "true";
  for (const kind of ["keydown", "mousedown", "click"]) host.addEventListener(kind, (event) => event.stopPropagation());
  // Its games are in a folder of their own, so the key guards nothing.
  const memory = { key: "0".repeat(32), keep() {}, recall: (games) => games[0] };
  const link = kernelLink(model);
  const unmount = mount(root, link, memory, root);
  return () => {
    unmount();
    link.leave();
  };
}

export default { render };
