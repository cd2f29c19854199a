// The whole game in one element, over any link to a server.
//
// `link` has `open(hear, closed)`, `send(text)`, `upload(name, file)` and `download(name, kind)`.
// `memory` has the browser's `key`, `keep(name)` for this tab's game, and `recall(games)`.
import { finder, make, menu, saveAs } from "./dom.js";
import { keyboard } from "./keys.js";
import { entityPanel } from "./panel.js";
import { gameScreen } from "./screen.js";

const RETRY_MS = 1000;
const RETRYING = "Trying again…";

export function mount(root, link, memory, keysOn) {
  const $ = finder(root);
  const screen = gameScreen(root);
  const send = (message) => link.send(JSON.stringify(message));
  const notify = (text) => ($("#notice").textContent = text);
  let model, game;
  let standing = new Map(); // What each entity goes back to when its keys are let go.
  let shown = Promise.resolve();
  let isGone = false;

  function order(entity, phrase = standing.get(entity) ?? "") {
    notify("");
    screen.expect(entity, phrase.trim().replace(/\s+/g, " ") || model.neutral);
    send({ type: "order", entity, phrase });
  }
  const stand = (entity, phrase) => order(entity, standing.set(entity, phrase).get(entity));
  const keys = keyboard(keysOn, order, (phrase) => Object.values(model.vocabulary).flat().includes(phrase));

  function start(entities, more) {
    const isOpponent = (_, index) =>
      game?.entities[index] ? game.opponents.includes(game.entities[index]) : model.hit_points && index > 0;
    const seed = Math.floor(Math.random() * 1e6);
    if (game) notify("The game that you left is under “Earlier games”.");
    send({ type: "start", entities, seed, opponents: entities.filter(isOpponent), ...more });
  }

  function setScene() {
    const absent = Object.keys(model.vocabulary).filter((name) => !game.entities.includes(name)).map((name) => [name, name]);
    keys.clear();
    standing.clear();
    screen.cast(game);
    $("#entities").replaceChildren(...game.entities.map((entity, index) => {
      const section = entityPanel(root, model, entity, index, { stand, keys });
      menu($("select", section), "Swap…", absent, (name) => start(game.entities.with(index, name)));
      $("[type=checkbox]", section).onchange = ({ target }) => send({ type: "steer", entity, by_opponent: target.checked });
      return section;
    }));
    menu($("#add"), "Add an entity…", absent, (name) => start([...game.entities, name]));
  }

  const hearers = {
    hello(hello) {
      model = hello;
      screen.resize(model.width, model.height);
      $("#offered").replaceChildren(...model.offered.map(({ picture, entities, seed }) => {
        const button = make("button", { onclick: () => start(entities, { seed }) });
        button.append(make("img", { src: picture, alt: `Start from this picture of ${entities.join(" and ")}` }));
        return button;
      }));
      send({ type: "join", key: memory.key });
    },

    kept({ games, is_playing }) {
      const takeUp = (name) => send({ type: "take_up", game: name });
      const label = ({ entities, steps, played }) =>
        `${entities.join(", ")}: ${steps / 4} s, ${new Date(1000 * played).toLocaleString([], { dateStyle: "short", timeStyle: "short" })}`;
      const others = games.filter(({ name }) => name !== game?.name);
      menu($("#kept"), "Earlier games…", others.map((each) => [label(each), each.name]), takeUp);
      if (is_playing) return;
      const last = memory.recall(games);
      last ? takeUp(last.name) : start(model.leads);
    },

    game(now) {
      const isNew = game?.name !== now.name;
      game = now;
      memory.keep(game.name);
      if ($("#notice").textContent.endsWith(RETRYING)) notify("");
      if (isNew) setScene();
      if (game.orders) standing = new Map(Object.entries(game.orders));
      for (const section of root.querySelectorAll("#entities section")) {
        $("[type=checkbox]", section).checked = game.opponents.includes(section.dataset.entity);
      }
      $("#goal").hidden = !game.hit_points || !game.opponents.length || Boolean(game.winners);
      $("#ending").hidden = !game.winners;
      $("#ending strong").textContent = game.winners?.length === 1 ? `${game.winners[0]} wins` : "A draw";
      $("#pause").textContent = game.paused ? "Play" : "Pause";
      $("#image").hidden = !game.files.image;
      $("#replay").textContent = game.replay;
      $("#branches").replaceChildren(...game.branches.flatMap((steps, branch) => [
        make("button", { textContent: `Back to ${steps / 4} s`, onclick: () => send({ type: "go_to", branch }) }),
        " ",
      ]));
    },

    near: ({ phrase, action }) => screen.nearest.set(phrase, action),
    refused: ({ reason }) => notify(reason),
    reading: ({ download }) => screen.reading(download),
    read: () => ($("#reading").hidden = true),
  };

  function hear(data) {
    if (typeof data === "string") {
      const message = JSON.parse(data);
      return hearers[message.type](message);
    }
    shown = shown.then(() => screen.show(data)).catch(reportError).then(() => send({ type: "seen" }));
  }

  function closed({ replaced, reason }) {
    $("#elsewhere").hidden = !replaced;
    hearers.read();
    if (replaced) return;
    notify(`${reason || "The connection has closed."} ${RETRYING}`);
    setTimeout(connect, RETRY_MS);
  }

  function connect() {
    $("#elsewhere").hidden = true;
    if (!isGone) link.open(hear, closed);
  }

  const attempt = (work) => (event) => work(event).catch(({ message }) => notify(message));
  $("#elsewhere button").onclick = connect;
  $("#pause").onclick = () => send({ type: game.paused ? "resume" : "pause" });
  $("#rewind").onclick = () => send({ type: "rewind", steps: 8 });
  $("#branch").onclick = () => send({ type: "branch" });
  $("#restart").onclick = () => start(model.leads.map((_, index) => game.entities[index]));
  $("#rematch").onclick = () => {
    start(game.entities);
    root.focus({ preventScroll: true });
  };
  for (const kind of ["video", "script", "image"]) {
    $(`#${kind}`).onclick = attempt(async () => saveAs(game.files[kind], await link.download(model.name, kind)));
  }
  $("#upload").onchange = attempt(async ({ target }) => {
    const [file] = target.files;
    if (!file) return;
    await link.upload(model.name, file).finally(() => (target.value = ""));
    start(game.entities, { from_upload: true });
    notify("If this picture dissolves, it is not of the world that the model learnt. Try one of those that it offers.");
  });
  connect();
  return () => (isGone = true);
}
