// The game as a page: a WebSocket to the server, and this browser's key to its games.
import { mount } from "./game/mount.js";

const REPLACED = 4000;
const SILENCE_MS = 5000; // The server speaks every second, so a longer silence is a dead link.
let socket;

async function fetched(path, options) {
  const failure = options ? "The upload failed. An image may be 16 MB at most." : "The download failed.";
  const response = await fetch(path, options).catch(() => Promise.reject(new Error(failure)));
  if (!response.ok) throw new Error(await response.text());
  return response.blob();
}

const link = {
  open(hear, closed) {
    const own = (socket = new WebSocket(new URL("socket", location.href.replace(/^http/, "ws"))));
    let watch;
    const end = ({ code, reason }) => {
      clearTimeout(watch);
      own.onclose = own.onmessage = null;
      own.close();
      closed({ replaced: code === REPLACED, reason });
    };
    const rewatch = () => {
      clearTimeout(watch);
      watch = setTimeout(() => end({}), SILENCE_MS);
    };
    own.binaryType = "arraybuffer";
    own.onclose = end;
    own.onmessage = ({ data }) => {
      rewatch();
      if (data !== "") hear(typeof data === "string" ? data : new Uint8Array(data));
    };
    rewatch();
  },
  send: (text) => socket.readyState === WebSocket.OPEN && socket.send(text),
  upload: (name, body) => fetched(`players/${name}/upload`, { method: "POST", body }),
  download: (name, kind) => fetched(`players/${name}/${kind}`),
};

// Not a cookie, which a browser would show to every other port of this host.
const hex = (byte) => byte.toString(16).padStart(2, "0");
localStorage.incantationKey ??= Array.from(crypto.getRandomValues(new Uint8Array(16)), hex).join("");

const memory = {
  key: localStorage.incantationKey,
  keep: (name) => (sessionStorage.incantationGame = name),
  // This tab's own game, or else the newest, if that is still going and no other tab has it.
  recall: (games) => games.find(({ name }) => name === sessionStorage.incantationGame)
    ?? games.slice(0, 1).find(({ is_open, is_over }) => !is_open && !is_over),
};

mount(document.querySelector("main"), link, memory, window);
