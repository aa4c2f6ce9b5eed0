// The page's state and input handling. The server holds the labels; a tab holds only its view and its selection.

import { MARGIN, ROW_HEIGHT, drawMap, drawTimeline, formatTime, getColor } from "./plots.js";

const POLL_INTERVAL_MS = 200;
const MIN_DRAG_PIXELS = 4;
const MIN_VISIBLE_SAMPLES = 10;
const MIN_SPECTROGRAM_RATE = 200;
const CLASS_KEYS = [..."123456789qwertuiop"];
const HELD_OUT_UNITS = {
  groups: "groups",
  recordings: "recordings",
  runs: "label runs. They share recordings with the training cases, so new recordings may score lower",
};

const getElement = (id) => document.getElementById(id);

async function callServer(operation, parameters = {}) {
  let response;
  try {
    response = await fetch(`api/${operation}`, { method: "POST", body: JSON.stringify(parameters) });
  } catch {
    throw new Error("The server is not running, so no further edit is saved. Start `tschorus label` again.");
  }
  if (response.ok) return response.json();
  const isJson = response.headers.get("content-type") === "application/json";
  throw new Error(isJson ? (await response.json()).error : await response.text());
}

function showNotice(text, isError = false) {
  getElement("notice").textContent = text;
  getElement("notice").classList.toggle("error", isError);
}

const showError = (error) => showNotice(error.message, true);

/** Return a function that runs `task` once at a time, and once more if it was called meanwhile. */
function coalesceCalls(task) {
  let running = null;
  let isPending = false;
  const runUntilCurrent = async () => {
    while (isPending) {
      isPending = false;
      await task().catch(showError);
    }
    running = null;
  };
  return () => {
    isPending = true;
    return (running ??= runUntilCurrent());
  };
}

// Actions run in the order of the key presses, so that a class key applies to the suggestion before it.
let actionQueue = Promise.resolve();
const enqueueAction = (action) => (actionQueue = actionQueue.then(action).catch(showError));

const overview = await callServer("get_overview");
let state = { classes: [], version: [] };
let recordingIndex = 0;
let range = [0, 1];
let drawn = null; // the view on screen, with its recording and range
let selection = null; // {recording, start, end}
let mapPoints = [];
const results = { suggestions: null, similar: null, suspects: null }; // {spans, index}
const visitedSuggestions = new Set();

const getRecording = () => overview.recordings[recordingIndex];
const getPlotWidth = () => Math.max(1, getElement("scroller").clientWidth - MARGIN.l - MARGIN.r);

const refreshTimeline = coalesceCalls(async () => {
  const request = { recording: recordingIndex, start: range[0], end: range[1] };
  const channel = getElement("spectrogram").value;
  const spectrogramChannel = channel === "" ? null : Number(channel);
  const width = Math.min(4096, getPlotWidth());
  const view = await callServer("get_view", { ...request, width, spectrogram_channel: spectrogramChannel });
  const { clientWidth, clientHeight } = getElement("scroller");
  await drawTimeline(getElement("plot"), {
    overview,
    recording: overview.recordings[request.recording],
    range: [request.start, request.end],
    view,
    classes: state.classes,
    spectrogramChannel,
    size: { width: clientWidth, height: clientHeight },
  });
  drawn = { ...request, view };
  setSelection(selection);
  history.replaceState(null, "", `#${request.recording},${request.start},${request.end}`);
  getElement("plot").dispatchEvent(new CustomEvent("drawn", { detail: drawn }));
});

const refreshMap = coalesceCalls(async () => {
  mapPoints = (await callServer("get_map")).points;
  await drawMap(getElement("map"), mapPoints);
});

function setRange(index, start, end) {
  if (index !== recordingIndex) selection = null;
  recordingIndex = index;
  getElement("recording").value = index;
  const { duration, step } = getRecording();
  const length = Math.min(duration, Math.max(end - start, MIN_VISIBLE_SAMPLES * step));
  const first = Math.max(0, Math.min(start, duration - length));
  range = [first, first + length];
  if (!overview.is_windowed) selection = { recording: index, start: 0, end: duration };
  return refreshTimeline();
}

function showRecording(index) {
  if (overview.recordings[index]) return setRange(index, 0, overview.recordings[index].duration);
}

function zoomView(factor, centre = (range[0] + range[1]) / 2) {
  if (factor < 1 && range[1] - range[0] <= 1.001 * MIN_VISIBLE_SAMPLES * getRecording().step) return;
  setRange(recordingIndex, ...range.map((x) => centre + (x - centre) * factor));
}

function panView(fraction, from = range) {
  setRange(recordingIndex, ...from.map((x) => x + fraction * (from[1] - from[0])));
}

function setSelection(span) {
  selection = span && { recording: span.recording, start: span.start, end: span.end };
  const element = getElement("selection");
  const isDrawn = selection && drawn?.recording === selection.recording;
  element.hidden = !(isDrawn && selection.end > drawn.start && selection.start < drawn.end);
  const recording = getRecording();
  const format = (x) => formatTime(recording, x, recording.step);
  getElement("selection-text").textContent = selection ? `${format(selection.start)} to ${format(selection.end)}` : "";
  if (element.hidden) return;
  const toPixel = (x) => Math.max(0, Math.min(1, (x - drawn.start) / (drawn.end - drawn.start))) * getPlotWidth();
  element.style.left = `${MARGIN.l + toPixel(selection.start)}px`;
  element.style.width = `${toPixel(selection.end) - toPixel(selection.start)}px`;
}

/** Select `span`, and show it with context on both sides. */
function showSpan(span, context = 4) {
  const margin = context * (span.end - span.start);
  const finished = setRange(span.recording, span.start - margin, span.end + margin);
  setSelection(span);
  return finished;
}

function requireSelection() {
  if (!selection) throw new Error("Select an interval first: drag on the signals, or click a bar.");
  return selection;
}

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function buildClassItem({ name, count }, code) {
  const key = CLASS_KEYS[code] ? [createElement("kbd", {}, CLASS_KEYS[code].toUpperCase()), " "] : [];
  const assignButton = createElement("button", { className: "assign" }, ...key, name);
  assignButton.style.borderLeftColor = getColor(code);
  assignButton.onclick = () => enqueueAction(() => assignLabel(name));
  const renameButton = createElement("button", { className: "rename" }, "Rename");
  renameButton.onclick = () => enqueueAction(() => renameClass(name));
  const countText = createElement("span", { className: "count", title: "Your intervals" }, String(count));
  return createElement("li", {}, assignButton, countText, renameButton);
}

function formatScore({ balanced_accuracy, case_count, cv_group_count, held_out }) {
  const score = `Held-out balanced accuracy: ${(100 * balanced_accuracy).toFixed(0)}%`;
  return `${score} on ${case_count} of your cases, leaving out each of ${cv_group_count} ${HELD_OUT_UNITS[held_out]}.`;
}

function setState(next) {
  const previous = state;
  if (next.version[0] < previous.version[0]) return; // a poll that an edit overtook
  state = next;
  getElement("undo").disabled = !state.can_undo;
  getElement("redo").disabled = !state.can_redo;
  getElement("activity").textContent = state.activity ?? "";
  getElement("score").textContent = state.score ? formatScore(state.score) : state.message;
  if (JSON.stringify(state.classes) !== JSON.stringify(previous.classes)) {
    getElement("classes").replaceChildren(...state.classes.map(buildClassItem));
  }
  if (state.version[0] !== previous.version[0]) results.suggestions = null;
  if (String(state.classes.map(({ name }) => name)) !== String(previous.classes.map(({ name }) => name))) {
    results.suspects = null; // their notes name the classes
  }
  if (String(state.version) === String(previous.version)) return;
  // The map waits for the refit, so that drawing it does not delay the new proposals.
  refreshTimeline().then(() => state.activity !== "Refitting" && refreshMap());
}

async function applyEdit(operation, parameters) {
  setState(await callServer(operation, parameters));
  showNotice(`Saved to ${overview.output}.`);
}

const assignLabel = (name) => applyEdit("set_label", { ...requireSelection(), name });

async function renameClass(name) {
  const newName = prompt(`Rename "${name}". The name of another class merges the two.`, name);
  if (newName !== null) await applyEdit("rename_class", { name, new_name: newName });
}

async function showNextResult(kind, title, fetchSpans) {
  // If there is no result, a class key that is already queued must not relabel the previous selection.
  if (overview.is_windowed && kind !== "similar") setSelection(null);
  if (!results[kind] || results[kind].index >= results[kind].spans.length) {
    showNotice("Searching…");
    results[kind] = { spans: await fetchSpans(), index: 0 };
  }
  const { spans, index } = results[kind];
  if (!spans.length) return showNotice(`${title}: none found.`);
  const span = spans[results[kind].index++];
  showNotice(`${title} ${index + 1} of ${spans.length}${span.note ? `: ${span.note}` : ""}.`);
  await showSpan(span, kind === "suspects" ? 1 : 4);
}

async function showNextSuggestion() {
  await showNextResult("suggestions", "Suggestion", async () => {
    const { spans } = await callServer("suggest_cases");
    if (spans.every((span) => visitedSuggestions.has(JSON.stringify(span)))) visitedSuggestions.clear();
    return spans.filter((span) => !visitedSuggestions.has(JSON.stringify(span)));
  });
  visitedSuggestions.add(JSON.stringify(selection));
}

/** Start a search from the selection, or continue the search if the selection is its latest result. */
function showNextSimilar() {
  const query = requireSelection();
  const latest = results.similar?.spans[results.similar.index - 1];
  if (!latest || Object.keys(query).some((key) => query[key] !== latest[key])) results.similar = null;
  return showNextResult("similar", "Similar case", async () => (await callServer("find_similar", query)).spans);
}

async function selectAdjacentSegment(direction) {
  const { duration, step } = getRecording();
  const edge = direction > 0 ? (selection?.end ?? range[0]) : (selection?.start ?? range[1]);
  const [start, end] = direction > 0 ? [edge + step / 2, duration] : [0, edge - step / 2];
  if (start >= end) return;
  const { segments } = await callServer("get_view", { recording: recordingIndex, start, end, width: 4096 });
  const segment = segments.at(direction > 0 ? 0 : -1);
  if (!segment) return;
  const span = { recording: recordingIndex, start: segment[0], end: segment[1] };
  if (span.start >= range[0] && span.end <= range[1]) setSelection(span);
  else await showSpan(span, 1);
}

async function saveModel() {
  const overwrite = state.model_exists;
  if (overwrite && !confirm(`Replace ${overview.model_output}?`)) return;
  showNotice("Fitting the model. You can label meanwhile.");
  getElement("save-model").disabled = true;
  callServer("save_model", { overwrite })
    .then(({ message }) => showNotice(message), showError)
    .finally(() => (getElement("save-model").disabled = false));
}

// [keys, button id, action]
const COMMANDS = [
  [["["], "previous-recording", () => showRecording(recordingIndex - 1)],
  [["]"], "next-recording", () => showRecording(recordingIndex + 1)],
  [["+", "="], "zoom-in", () => zoomView(0.5)],
  [["-"], "zoom-out", () => zoomView(2)],
  [["0"], "show-all", () => showRecording(recordingIndex)],
  [["arrowleft"], null, () => panView(-0.25)],
  [["arrowright"], null, () => panView(0.25)],
  [[","], null, () => selectAdjacentSegment(-1)],
  [["."], null, () => selectAdjacentSegment(1)],
  [["escape"], null, () => setSelection(null)],
  [["z"], "undo", () => applyEdit("undo_edit")],
  [["y"], "redo", () => applyEdit("redo_edit")],
  [["delete", "backspace"], "erase", () => assignLabel(null)],
  [["a"], "accept", () => applyEdit("accept_proposals", { ...requireSelection(), fit_version: drawn.view.fit_version })],
  [["n"], "suggest", showNextSuggestion],
  [["f"], "similar", showNextSimilar],
  [["s"], "suspect", () => showNextResult("suspects", "Suspect", async () => (await callServer("find_suspects")).spans)],
  [[], "save-model", saveModel],
];

function handleKey(event) {
  let key = event.key.toLowerCase();
  if (event.target.matches("input, select")) return;
  // Some keyboard layouts type brackets with AltGr, which is reported as Control and Alt.
  const isShortcut = (event.ctrlKey || event.metaKey || event.altKey) && !"[]".includes(key);
  if (isShortcut && !"zy".includes(key)) return;
  if (key === "z" && event.shiftKey) key = "y";
  const code = CLASS_KEYS.indexOf(key);
  let action = COMMANDS.find(([keys]) => keys.includes(key))?.[2];
  if (code >= 0) action = () => state.classes[code] && assignLabel(state.classes[code].name);
  if (!action) return;
  event.preventDefault();
  enqueueAction(action);
}

function getPointerX(event) {
  const pixel = event.clientX - getElement("timeline").getBoundingClientRect().left - MARGIN.l;
  return drawn.start + Math.max(0, Math.min(1, pixel / getPlotWidth())) * (drawn.end - drawn.start);
}

/** Return the bar under the pointer. On the signals, that is the proposed segment. */
function findClickedSpan(event) {
  const row = Math.floor((event.clientY - getElement("timeline").getBoundingClientRect().top - MARGIN.t) / ROW_HEIGHT);
  const { user, accepted, proposals, segments } = drawn.view;
  const x = getPointerX(event);
  const interval = ([[...user, ...accepted], proposals][row] ?? segments).find(([start, end]) => start <= x && x < end);
  return interval && { recording: drawn.recording, start: interval[0], end: interval[1] };
}

function handlePointerDown(down) {
  if (drawn?.recording !== recordingIndex || down.button > 1) return;
  const timeline = getElement("timeline");
  const isPanning = down.shiftKey || down.button === 1;
  const [anchor, initialRange] = [getPointerX(down), range];
  let isDragging = false;
  document.activeElement?.blur();
  timeline.setPointerCapture(down.pointerId);
  timeline.onpointermove = (event) => {
    isDragging ||= Math.abs(event.clientX - down.clientX) >= MIN_DRAG_PIXELS;
    if (isDragging && isPanning) panView((down.clientX - event.clientX) / getPlotWidth(), initialRange);
    else if (isDragging && overview.is_windowed) {
      const x = getPointerX(event);
      setSelection({ recording: recordingIndex, start: Math.min(anchor, x), end: Math.max(anchor, x) });
    }
  };
  timeline.onpointerup = timeline.onpointercancel = (event) => {
    timeline.onpointermove = timeline.onpointerup = timeline.onpointercancel = null;
    if (!isDragging && !isPanning && overview.is_windowed) setSelection(findClickedSpan(event));
  };
}

function handleWheel(event) {
  const isOverPlot = event.clientX - getElement("timeline").getBoundingClientRect().left > MARGIN.l;
  if (!drawn || !isOverPlot) return; // over the axis labels, the wheel scrolls through the channels
  event.preventDefault();
  const scale = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30;
  if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) panView((scale * event.deltaX) / getPlotWidth());
  else zoomView(Math.exp((scale * event.deltaY) / 300), getPointerX(event));
}

function attachHandlers() {
  for (const [, id, action] of COMMANDS) if (id) getElement(id).onclick = () => enqueueAction(action);
  document.addEventListener("keydown", handleKey);
  getElement("timeline").addEventListener("pointerdown", handlePointerDown);
  getElement("timeline").addEventListener("wheel", handleWheel, { passive: false });
  getElement("map").on("plotly_click", ({ points }) => showSpan(mapPoints[points[0].pointIndex]));
  getElement("recording").onchange = ({ target }) => (target.blur(), showRecording(Number(target.value)));
  getElement("spectrogram").onchange = ({ target }) => (target.blur(), refreshTimeline());
  getElement("new-class").onsubmit = (event) => {
    event.preventDefault();
    const input = getElement("class-name");
    const name = input.value;
    input.value = "";
    document.activeElement?.blur();
    enqueueAction(async () => setState(await callServer("add_class", { name })));
  };
  new ResizeObserver(refreshTimeline).observe(getElement("scroller"));
}

async function pollState() {
  await callServer("get_state").then(setState).catch(showError);
  setTimeout(pollState, POLL_INTERVAL_MS);
}

overview.recordings.forEach(({ name, group }, index) =>
  getElement("recording").add(new Option(group === null ? name : `${name} (${group})`, index)),
);
getElement("spectrogram").append(new Option("off", ""), ...overview.channels.map((name, i) => new Option(name, i)));
getElement("spectrogram").value = overview.rate >= MIN_SPECTROGRAM_RATE ? "0" : "";
await drawMap(getElement("map"), []);
const [savedIndex, savedStart, savedEnd] = location.hash.slice(1).split(",").map(Number);
if (overview.recordings[savedIndex] && savedStart < savedEnd) setRange(savedIndex, savedStart, savedEnd);
else showRecording(0);
attachHandlers();
pollState();
