// Draws the timeline and the map with Plotly. Interaction is handled by main.js.

const COLORS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#7b5fc4", "#8c6d31", "#b5bd00"];
const UNLABELLED_COLOR = "#9aa5b1";
const ROW_NAMES = ["labels", "proposals", "segments"];
const MIN_CHANNEL_HEIGHT = 56;
const GAP = 10;
const CLOCK_STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400];
const FONT = { family: "system-ui, sans-serif", size: 11, color: "#1f2933" };

export const MARGIN = { l: 96, r: 24, t: 6, b: 58 };
export const ROW_HEIGHT = 22;

export const getColor = (code) =>
  code < 0 ? UNLABELLED_COLOR : (COLORS[code] ?? `hsl(${Math.round(code * 137.5) % 360}, 55%, 45%)`);

// Plotly interprets a subset of HTML in all text.
const escapeText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

/** Format `x` on the recording's clock, with enough decimals for `resolution`. */
export function formatTime(recording, x, resolution) {
  const time = recording.origin + x;
  const decimals = Math.min(6, Math.max(0, Math.ceil(-Math.log10(resolution) - 1e-9)));
  if (!hasClockTicks(recording)) return time.toFixed(decimals);
  const rounded = Math.round(time * 10 ** decimals) / 10 ** decimals;
  const seconds = Math.floor(rounded);
  const fraction = (rounded - seconds).toFixed(decimals).slice(1);
  const iso = new Date(1000 * seconds).toISOString();
  if (recording.clock === "seconds") return Math.floor(seconds / 3600) + iso.slice(13, 19) + fraction;
  return (recording.clock === "date" ? `${iso.slice(0, 10)} ` : "") + iso.slice(11, 19) + fraction;
}

function hasClockTicks({ clock, origin, duration }) {
  return clock === "seconds" ? duration > 600 && origin >= 0 : clock !== "steps";
}

function buildTimeAxis(recording, [start, end], width) {
  const minStep = ((end - start) * 110) / width;
  const power = 10 ** Math.floor(Math.log10(minStep));
  let step = [1, 2, 5, 10].map((factor) => factor * power).find((value) => value >= minStep);
  if (hasClockTicks(recording) && minStep > 1) {
    step = CLOCK_STEPS.find((value) => value >= minStep) ?? 86400 * Math.ceil(minStep / 86400);
  }
  const first = Math.ceil((recording.origin + start) / step) * step - recording.origin;
  const tickvals = Array.from({ length: Math.floor((end - first) / step) + 1 }, (_, index) => first + index * step);
  const ticktext = tickvals.map((x) => formatTime(recording, x, step).replace(/(.*) (.*)/, "$2<br>$1"));
  let title = `time (${recording.zone || (hasClockTicks(recording) ? "h:min:s" : "s")})`;
  if (recording.clock === "steps") title = "sample";
  const axis = { range: [start, end], tickvals, ticktext, anchor: "free", position: 0, zeroline: false };
  return { ...axis, title: { text: title, standoff: 2 }, gridcolor: "#eceff3", tickangle: 0 };
}

function buildBars(intervals, row, [start, end], width, getStyle, marker = {}) {
  const pixel = (end - start) / width;
  const lefts = intervals.map(([left]) => Math.max(left, start));
  const lengths = intervals.map(([, right], index) => Math.max(Math.min(right, end) - lefts[index], pixel));
  const styles = intervals.map(([, , value]) => getStyle(value));
  return {
    type: "bar",
    orientation: "h",
    base: lefts,
    x: lengths,
    y: intervals.map(() => row),
    width: 0.86,
    marker: { color: styles.map((style) => style.color), line: { width: 0 }, ...marker },
    text: styles.map(({ name = "" }, index) => (lengths[index] / pixel > 7 * name.length + 8 ? escapeText(name) : "")),
    textposition: "inside",
    insidetextanchor: "middle",
    textangle: 0,
    textfont: { color: marker.opacity || marker.pattern ? FONT.color : "white" },
  };
}

export function drawTimeline(element, { overview, recording, range, view, classes, spectrogramChannel, size }) {
  const width = size.width - MARGIN.l - MARGIN.r;
  const rowsHeight = ROW_NAMES.length * ROW_HEIGHT;
  const panelCount = overview.channels.length + (view.spectrogram ? 2 : 0);
  const innerHeight = Math.max(size.height - MARGIN.t - MARGIN.b, rowsHeight + panelCount * MIN_CHANNEL_HEIGHT);
  const panelHeight = (innerHeight - rowsHeight) / panelCount;
  const getClassStyle = (code) => ({ color: getColor(code), name: classes[code]?.name });
  const getSegmentStyle = (index) => ({ color: index % 2 ? "#aeb8c4" : "#d5dbe3" });
  const hatching = { pattern: { shape: "/", bgcolor: "white", solidity: 0.45, size: 6 }, opacity: 0.7 };
  const traces = [
    buildBars(view.user, 0, range, width, getClassStyle),
    buildBars(view.accepted, 0, range, width, getClassStyle, hatching),
    buildBars(view.proposals, 1, range, width, getClassStyle, { opacity: 0.5 }),
    buildBars(view.segments, 2, range, width, getSegmentStyle),
  ];
  const layout = {
    width: size.width,
    height: innerHeight + MARGIN.t + MARGIN.b,
    margin: { ...MARGIN, autoexpand: false },
    font: FONT,
    showlegend: false,
    barmode: "overlay",
    annotations: [],
    xaxis: buildTimeAxis(recording, range, width),
    yaxis: {
      domain: [1 - rowsHeight / innerHeight, 1],
      range: [2.5, -0.5],
      tickvals: [0, 1, 2],
      ticktext: ROW_NAMES,
      showgrid: false,
      zeroline: false,
    },
  };
  const addPanel = (index, span, title, trace) => {
    const top = innerHeight - rowsHeight - index * panelHeight;
    const domain = [Math.max(0, top - span * panelHeight) / innerHeight, (top - GAP) / innerHeight];
    layout[`yaxis${index + 2}`] = { domain, nticks: 5, zeroline: false, showline: true, gridcolor: "#eceff3" };
    const position = { xref: "paper", yref: "paper", x: 0, y: domain[1], xanchor: "left", yanchor: "top" };
    layout.annotations.push({ ...position, text: escapeText(title), showarrow: false, bgcolor: "#ffffffd8" });
    traces.push({ ...trace, yaxis: `y${index + 2}` });
  };
  overview.channels.forEach((name, index) => {
    const line = { width: 1, color: "#34495e", simplify: false };
    addPanel(index, 1, name, { type: "scatter", mode: "lines", x: view.x, y: view.channels[index], line });
  });
  if (view.spectrogram) {
    const { x, frequencies, power } = view.spectrogram;
    const unit = overview.rate ? "Hz" : "cycles per sample";
    const title = `${overview.channels[spectrogramChannel]}: frequency (${unit})`;
    const trace = { type: "heatmap", x, y: frequencies, z: power, colorscale: "Viridis", showscale: false };
    addPanel(overview.channels.length, 2, title, trace);
  }
  return Plotly.react(element, traces, layout, { staticPlot: true });
}

export function drawMap(element, points) {
  const trace = {
    type: "scatter",
    mode: "markers",
    x: points.map((point) => point.x),
    y: points.map((point) => point.y),
    hoverinfo: "none",
    marker: {
      color: points.map((point) => getColor(point.label >= 0 ? point.label : point.prediction)),
      size: points.map((point) => (point.label >= 0 ? 8 : 4)),
      opacity: 0.8,
      line: { width: 0 },
    },
  };
  const buildAxis = (text) => ({ title: { text, standoff: 2 }, zeroline: false, showgrid: false, fixedrange: true });
  const layout = {
    margin: { l: 42, r: 4, t: 4, b: 36 },
    font: FONT,
    hovermode: "closest",
    xaxis: buildAxis("t-SNE 1"),
    yaxis: buildAxis("t-SNE 2"),
  };
  return Plotly.react(element, [trace], layout, { displayModeBar: false });
}
