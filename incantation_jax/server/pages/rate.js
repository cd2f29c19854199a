const $ = (selector) => document.querySelector(selector);
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
const SCORES = ["0 absent", "1 partial", "2 full"];
const video = $("video");
let query, clips, place, given, saving, loaded;

async function ask(path, options) {
  const response = await fetch(`${path}?${query}`, options).catch(() => null);
  $("#notice").textContent = response?.ok ? "" : ((await response?.text()) ?? "The server does not answer.");
  return response?.ok ? response : null;
}

const isAnswered = () => given.length === clips[place].asked.length;

function question({ entity, action, picture, orders }, row) {
  const box = make("fieldset", { className: row === given.length ? "current" : "", disabled: !loaded });
  if (picture !== null) box.append(make("img", { src: `pictures/${picture}`, alt: entity }));
  const times = make("p", { className: "dim" });
  if (orders.length === 1 && !orders[0][0]) times.append("The order begins as the clip does.");
  else times.append(...orders.map(([at, order]) => make("span", { at, textContent: `${at} s ${order || "no order"} ` })));
  const buttons = make("div", { className: "row" });
  buttons.append(
    ...SCORES.map((textContent, score) =>
      make("button", { textContent, ariaPressed: given[row] === score, onclick: () => answer(row, score) })),
  );
  box.append(make("h2", { textContent: orders.length > 1 ? entity : `${entity}: ${action}` }), times, buttons);
  return box;
}

function draw() {
  $("#questions").replaceChildren(...clips[place].asked.map(question));
  $("#answered").hidden = saving || !isAnswered();
}

function open(wanted) {
  place = wanted < 0 ? clips.length : wanted;
  const left = clips.filter((clip) => !clip.scores).length;
  $("#progress").textContent = `${clips.length - left} of ${clips.length} rated`;
  $("#done").textContent = left ? `${left} clip(s) were skipped. Reload to try them again.` : "You have rated every clip. Thank you.";
  $("main").hidden = !($("#done").hidden = place < clips.length);
  $("#back").hidden = !place;
  if ($("main").hidden) return void (given = []);
  const { asked, scores } = clips[place];
  [given, loaded, $("#broken").hidden] = [scores ? asked.map(({ entity }) => scores[entity]) : [], false, true];
  video.src = `clips/${place}?${query}`;
  draw();
}

const openNext = () => open(clips.findIndex((clip) => !clip.scores && !clip.skipped));

async function answer(row, score) {
  if (saving || !loaded || row > given.length) return;
  given[row] = score;
  saving = isAnswered();
  draw();
  if (!saving) return;
  const scores = Object.fromEntries(clips[place].asked.map(({ entity }, index) => [entity, given[index]]));
  const saved = await ask(`clips/${place}`, { method: "POST", body: JSON.stringify(scores) });
  saving = false;
  if (!saved) return open(place);
  clips[place].scores = scores;
  openNext();
}

function goBack() {
  const isBegun = given.length && !isAnswered();
  open(isBegun ? place : Math.max(0, place - 1));
}

function change() {
  given = [];
  draw();
}

async function begin(rater) {
  query = new URLSearchParams({ rater });
  const response = await ask("clips");
  clips = await response?.json();
  if (!clips) return;
  // Clips are addressed by index, which means another clip if the server restarts on other ones.
  query.set("clip_set", response.headers.get("Clip-Set"));
  sessionStorage.rater = $("bdi").textContent = rater;
  [$("form").hidden, $("#rater").hidden] = [true, false];
  openNext();
}

video.onloadeddata = video.onerror = (event) => {
  $("#broken").hidden = loaded = event.type !== "error";
  if (place < clips.length) draw();
};
video.ontimeupdate = () => {
  for (const order of document.querySelectorAll("fieldset span")) {
    const isNow = order.at <= video.currentTime && !(order.nextSibling?.at <= video.currentTime);
    order.classList.toggle("now", isNow);
  }
};

const actions = {
  back: goBack,
  change,
  onward: openNext,
  retry: () => open(place),
  skip: () => openNext((clips[place].skipped = true)),
  leave: () => location.reload(sessionStorage.removeItem("rater")),
};
for (const [id, action] of Object.entries(actions)) $(`#${id}`).onclick = () => saving || action();

$("form").onsubmit = (event) => {
  event.preventDefault();
  begin($("input").value);
};

addEventListener("keydown", (event) => {
  if (!clips || saving || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "Backspace") return goBack();
  if (place === clips.length) return;
  // A score that was given stays until the rater asks to change it.
  if (!isAnswered()) /^[012]$/.test(event.key) && answer(given.length, Number(event.key));
  else if (event.key.toLowerCase() === "c") change();
  else if (event.key === "Enter" && !event.target.closest("button:not([hidden])")) openNext();
});

// The autofocus attribute waits for the first paint, and keys typed before that are lost.
$("input").focus();
if (sessionStorage.rater) begin(sessionStorage.rater);
