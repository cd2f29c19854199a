// The picture, with the names and bars that lie over it and the words under it.
import { finder, make } from "./dom.js";

const FRAME_MS = 1000 / 16;

export function gameScreen(root) {
  const $ = finder(root);
  const canvas = $("canvas");
  const nearest = new Map(); // The action that each typed phrase lies near, or null.
  let overlays = new Map();
  let awaited, reaction, playback;

  function overlay({ points, places }) {
    for (const [entity, { name, bar }] of overlays) {
      name.hidden = !(entity in places);
      name.style.left = `${(100 * places[entity]) / canvas.width}%`;
      bar.style.order = Math.round(places[entity] ?? 0); // So that a bar is on its fighter's side.
      $("meter", bar).value = points?.[entity] ?? 0;
      $("span", bar).textContent = `${entity} ${points?.[entity]}`;
    }
  }

  function caption({ step, prompt, ms, dropped }) {
    const doing = new Map(prompt);
    if (awaited && ms !== null && doing.get(awaited.entity) === awaited.phrase) {
      reaction = performance.now() - awaited.at;
      awaited = null;
    }
    $("#prompt").textContent = prompt.map(([who, what]) => `${who} performs ${what.replace(/\.+$/, "")}.`).join(" ");
    const explained = (what) => nearest.get(what) ? `lies nearest to ${nearest.get(what)}` : "is far from all that this model knows";
    $("#near").textContent = [...new Set(doing.values())]
      .filter((what) => nearest.has(what)).map((what) => `“${what}” ${explained(what)}.`).join(" ");
    $("#figures").textContent = [
      `${(step / 4).toFixed(1)} s`,
      ms && `step ${ms.toFixed(0)} ms`,
      reaction && `order to picture ${reaction.toFixed(0)} ms`,
      dropped && `${4 * dropped} frames dropped`,
    ].filter(Boolean).join(" · ");
    for (const button of root.querySelectorAll(".actions button")) {
      button.ariaPressed = doing.get(button.closest("section").dataset.entity) === button.value;
    }
  }

  return {
    nearest,
    expect: (entity, phrase) => (awaited = { entity, phrase, at: performance.now() }),

    resize(width, height) {
      if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
      $("#stage").style.setProperty("--aspect", width / height);
    },

    cast({ entities, hit_points: max }) {
      overlays = new Map(entities.map((entity) => {
        const bar = make("label", { hidden: !max });
        const meter = make("meter", { max, value: max, low: 0.3 * max, high: 0.7 * max, optimum: max });
        bar.append(make("span"), meter);
        return [entity, { name: make("span", { textContent: entity, hidden: true }), bar }];
      }));
      $("#names").replaceChildren(...[...overlays.values()].map(({ name }) => name));
      $("#bars").replaceChildren(...[...overlays.values()].map(({ bar }) => bar));
    },

    // A message is a line of JSON, and then a picture of its frames one above another.
    async show(bytes) {
      const cut = bytes.indexOf(10);
      const about = JSON.parse(new TextDecoder().decode(bytes.subarray(0, cut)));
      const strip = await createImageBitmap(new Blob([bytes.subarray(cut + 1)]));
      const count = strip.height / canvas.height;
      let next = about.ms === null ? count - 1 : 0; // A rewind shows only where it ends.
      const draw = () => next < count && canvas.getContext("2d").drawImage(strip, 0, -canvas.height * next++);
      clearInterval(playback?.timer);
      playback?.strip.close();
      playback = { strip, timer: setInterval(draw, FRAME_MS) };
      draw();
      overlay(about);
      caption(about);
    },

    reading(download) {
      const [done, total] = download ?? [];
      const megabytes = (bytes) => Math.round(bytes / 1e6);
      $("#reading").hidden = false;
      $("#reading span").textContent = download
        ? `Downloading the text encoder: ${megabytes(done)} of ${megabytes(total)} MB. The buttons and keys still work.`
        : "Reading a new phrase…";
      Object.assign($("progress"), { hidden: !download, max: total ?? 1, value: done ?? 0 });
    },
  };
}
