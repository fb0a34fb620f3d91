"use strict";
// Draws the report's curves as SVG, from the data of `chart_data` in charts.py.
// Text from a run enters the page through textContent only.
const data = JSON.parse(document.getElementById("data").textContent);
const [axis, smoothing, logarithmic, readout, all] = ["axis", "smoothing", "logarithmic", "readout", "all"].map((id) =>
  document.getElementById(id),
);
const boxes = [...document.querySelectorAll("#runs tbody input")];
const figures = [...document.querySelectorAll("figure")];
const MARGIN = { left: 54, right: 16, top: 10, bottom: 24 };
const FEW_POINTS = 30; // a curve with no more points gets markers, and is not smoothed
const READOUT_ROWS = 12;
let zoom = null; // the range of x that all charts show, or null for all of it

// Append a new element to `parent`, and return it.
function add(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

// The CSS classes that give a run its colour and dash pattern.
const lineStyle = (run) => `c${run % 10} d${Math.floor(run / 10) % 3}`;
const extent = (values) => values.reduce(([a, b], v) => [Math.min(a, v), Math.max(b, v)], [Infinity, -Infinity]);

// Format a number in few characters, as 1.5k or 2e-5.
function formatNumber(value, digits = 5) {
  const size = Math.abs(value);
  if (size && (size < 1e-2 || size >= 1e12)) return Number(value.toPrecision(digits)).toExponential();
  const [unit, suffix] = size >= 1e9 ? [1e9, "G"] : size >= 1e6 ? [1e6, "M"] : size >= 1e4 ? [1e3, "k"] : [1, ""];
  return Number((value / unit).toPrecision(digits)) + suffix;
}

// Return up to about `count` round values between `low` and `high`, at least `minGap` apart.
function ticks(low, high, count, minGap = 0) {
  const rough = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(minGap, power * [1, 2, 5, 10].find((factor) => factor * power * 1.001 >= rough));
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
}

// Return the ticks of a log scale, whose ends are given as powers of ten.
function logTicks(low, high) {
  if (high - low < 1) return ticks(10 ** low, 10 ** high, 6);
  const powers = ticks(Math.floor(low), high, 6, 1);
  const factors = high - low < 2.5 ? [1, 2, 5] : [1];
  return powers.flatMap((p) => factors.map((f) => f * 10 ** p)).filter((v) => v >= 10 ** low && v <= 10 ** high);
}

// Return a function that maps a run's steps to the chosen x axis. It must be called with rising steps.
function stepToX(run) {
  if (axis.value === "step") return (step) => step;
  const totals = data.totals[axis.value][run];
  let at = 1;
  return (step) => {
    if (totals.length < 2) return NaN;
    while (at < totals.length - 1 && totals[at][0] < step) at++;
    const [[left, before], [right, after]] = [totals[at - 1], totals[at]];
    return before + ((after - before) * (step - left)) / (right - left);
  };
}

// Return a run's points in a chart. `y` is the debiased exponential moving average of `value`.
function curve(chart, run) {
  const toAxis = stepToX(run);
  const decay = chart.smoothed && chart.lines[run].length > FEW_POINTS ? Number(smoothing.value) : 0;
  let sum = 0;
  let weight = 0;
  const points = chart.lines[run].map(([step, value, low = value, high = value]) => {
    [sum, weight] = [decay * sum + value, decay * weight + 1];
    return { step, x: toAxis(step), y: sum / weight, value, low, high };
  });
  const bucketed = chart.lines[run].some((point) => point.length > 2);
  return { run, bucketed, points: points.filter((point) => Number.isFinite(point.x)) };
}

// Redraw one chart: its axes, the ticked runs' curves, and the handlers for the tooltip and for zooming.
function draw(figure) {
  const svg = figure.querySelector("svg");
  const chart = data.charts[figure.dataset.chart];
  const { width, height } = svg.getBoundingClientRect();
  const [plotWidth, plotHeight] = [width - MARGIN.left - MARGIN.right, height - MARGIN.top - MARGIN.bottom];
  svg.replaceChildren();
  svg.onpointerdown = svg.onpointermove = svg.onpointerup = null;
  if (plotWidth <= 0) return;
  const curves = boxes.flatMap((box, run) => (box.checked ? [curve(chart, run)] : []));
  const allPoints = curves.flatMap((each) => each.points);
  const [first, last] = zoom ?? [0, extent(allPoints.map((point) => point.x))[1] || 1];
  const inside = (point) => point.x >= first && point.x <= last;
  const values = allPoints.filter(inside).flatMap((point) => [point.low, point.y, point.high]);
  if (!values.length) {
    add(svg, "text", { x: width / 2, y: height / 2, "text-anchor": "middle" }, "nothing to show");
    return;
  }

  const positive = values.filter((value) => value > 0);
  const log = logarithmic.checked && positive.length > 0 && extent(values)[0] >= 0;
  const scale = log ? (value) => Math.log10(Math.max(value, 1e-300)) : (value) => value;
  let [low, high] = extent(log ? positive : values).map(scale);
  const room = Math.max(0.05 * (high - low), 1e-3 * Math.abs(high)) || 1;
  [low, high] = [low - room, high + room];
  const toX = (x) => MARGIN.left + (plotWidth * (x - first)) / (last - first);
  const toY = (y) => Math.min(10 * height, MARGIN.top + (plotHeight * (high - scale(y))) / (high - low));
  for (const tick of log ? logTicks(low, high) : ticks(low, high, 7)) {
    add(svg, "line", { class: "grid", x1: MARGIN.left, x2: width - MARGIN.right, y1: toY(tick), y2: toY(tick) });
    add(svg, "text", { x: MARGIN.left - 7, y: toY(tick) + 4, "text-anchor": "end" }, formatNumber(tick));
  }
  const [unit, suffix] = axis.value !== "time" ? [1, ""] : last > 7200 ? [3600, " h"] : last > 120 ? [60, " min"] : [1, " s"];
  for (const tick of ticks(first / unit, last / unit, plotWidth / 55, suffix ? 0 : 1)) {
    add(svg, "text", { x: toX(tick * unit), y: height - 7, "text-anchor": "middle" }, formatNumber(tick) + suffix);
  }

  const clip = `clip${figure.dataset.chart}`;
  add(add(svg, "clipPath", { id: clip }), "rect", { x: MARGIN.left - 3, y: MARGIN.top, width: plotWidth + 6, height: plotHeight });
  const path = (points, key) => points.map((p) => `${toX(p.x).toFixed(1)},${toY(p[key]).toFixed(1)}`).join(" ");
  for (const { run, bucketed, points } of curves.filter((each) => each.points.length)) {
    const group = add(svg, "g", { class: lineStyle(run), "data-curve": run, "clip-path": `url(#${clip})` });
    if (bucketed) add(group, "polygon", { class: "range", points: `${path(points, "high")} ${path([...points].reverse(), "low")}` });
    else add(group, "polyline", { class: "raw", points: path(points, "value") });
    add(group, "polyline", { class: "curve", points: path(points, "y") });
    if (points.length <= FEW_POINTS) for (const p of points) add(group, "circle", { cx: toX(p.x), cy: toY(p.y), r: 2.5 });
  }

  const cursor = add(svg, "rect", { class: "cursor", y: MARGIN.top, height: plotHeight, width: 0 });
  const pointerX = (event) => {
    const share = (event.clientX - svg.getBoundingClientRect().left - MARGIN.left) / plotWidth;
    return first + (last - first) * Math.min(1, Math.max(0, share));
  };
  let dragStart = null;
  svg.onpointerdown = (event) => (dragStart = pointerX(event));
  svg.onpointermove = (event) => {
    const [left, right] = extent([pointerX(event), dragStart ?? pointerX(event)]).map(toX);
    cursor.setAttribute("x", left);
    cursor.setAttribute("width", Math.max(1, right - left));
    showReadout(event, curves, pointerX(event), (last - first) / 20);
  };
  svg.onpointerup = (event) => {
    const range = extent([pointerX(event), dragStart ?? pointerX(event)]);
    dragStart = null;
    if (toX(range[1]) - toX(range[0]) > 8) setZoom(range);
  };
  svg.onpointerleave = () => {
    [dragStart, readout.hidden] = [null, true];
    cursor.setAttribute("width", 0);
  };
}

// Show each curve's value nearest to `x` in the tooltip. A curve that ends over `tolerance` before `x` is left out.
function showReadout(event, curves, x, tolerance) {
  const rows = curves
    .filter(({ points }) => points.length && x <= points.at(-1).x + tolerance)
    .map((each) => ({ ...each, ...each.points.reduce((a, b) => (Math.abs(b.x - x) < Math.abs(a.x - x) ? b : a)) }))
    .sort((a, b) => b.value - a.value);
  readout.replaceChildren();
  for (const { run, bucketed, step, value } of rows.slice(0, READOUT_ROWS)) {
    const row = add(readout, "div");
    add(row, "span", { class: `swatch ${lineStyle(run)}` });
    add(row, "b", {}, formatNumber(value));
    add(row, "span", { class: "faint" }, `${bucketed ? "mean up to step" : "step"} ${step.toLocaleString("en")} · `);
    add(row, "span", {}, data.names[run]);
  }
  if (rows.length > READOUT_ROWS) add(readout, "div", { class: "faint" }, `and ${rows.length - READOUT_ROWS} more`);
  readout.hidden = !rows.length;
  const beside = (at, size, room) => `${Math.max(0, at + 16 + size > room ? at - 16 - size : at + 16)}px`;
  readout.style.left = beside(event.clientX, readout.offsetWidth, innerWidth);
  readout.style.top = beside(event.clientY, readout.offsetHeight, innerHeight);
}

// Redraw all charts, and hide the rows of the runs that are not ticked.
function refresh() {
  for (const element of document.querySelectorAll("[data-run]")) element.hidden = !boxes[element.dataset.run].checked;
  all.checked = boxes.every((box) => box.checked);
  figures.forEach(draw);
}

function setZoom(range) {
  zoom = range;
  refresh();
}

// Dim every curve but those of `run`. With null, dim none.
function highlight(run) {
  for (const group of document.querySelectorAll("[data-curve]")) {
    group.classList.toggle("dimmed", run !== null && boxes[run].checked && group.dataset.curve !== run);
  }
}

for (const input of [...boxes, smoothing, logarithmic]) input.oninput = refresh;
axis.oninput = () => setZoom(null);
all.oninput = () => {
  for (const box of boxes) box.checked = all.checked;
  refresh();
};
for (const row of document.querySelectorAll("[data-highlights]")) {
  row.onpointerenter = () => highlight(row.dataset.highlights);
  row.onpointerleave = () => highlight(null);
}
for (const figure of figures) {
  figure.ondblclick = () => setZoom(null);
  new ResizeObserver(() => draw(figure)).observe(figure);
}
refresh();
