// One chart: any number of lines by step, some of them with intervals. uPlot draws it.

import { el, fill, quiet, row } from "./dom.js";
import { counted, number } from "./format.js";
import { link } from "./place.js";

const HEIGHT = 120;
// The first steps have no staleness, and their mismatch of 1e-12 would flatten all the rest.
const MOST_DECADES = 4;
const PALETTE = ["accent", "second", "good", "third", "bad", "quiet"];

export class Chart {
  #lines = [];
  #lastStep = 1;
  #plot;

  constructor({ name, title, format = number, isLog = false, empty = "No steps yet", open = openStep }) {
    Object.assign(this, { format, isLog, empty, open });
    this.reading = el("output", { class: "end" });
    this.area = el("div", { class: "plot", role: "img", "aria-label": `${title} by step` });
    this.legend = el("figcaption", { class: "row" });
    this.node = el("figure", { class: "card chart", id: name }, row(el("h2", {}, title), this.reading), this.area, this.legend);
    new ResizeObserver(() => this.#plot?.setSize(this.#size())).observe(this.area);
  }

  // A line is { label, points: [[step, value]], notes: Map(step => { low, high, tasks, version }) }.
  draw(lines = this.#lines, lastStep = this.#lastStep) {
    [this.#lines, this.#lastStep] = [lines, Math.max(1, lastStep)];
    const shape = JSON.stringify([lines.map((line) => line.label), colour("text")]);
    if (this.#plot && shape === this.shape) this.#plot.setData(this.#table());
    else this.#build();
    this.shape = shape;
    this.#read();
  }

  #build() {
    this.#plot?.destroy();
    this.#plot = undefined;
    const hasNames = this.#lines.some((line) => line.label);
    fill(this.legend, hasNames && this.#lines.map((line, index) => swatch(line.label, index)));
    fill(this.area, !this.#lines.length && quiet(this.empty));
    if (!this.#lines.length) return;
    const axis = { stroke: colour("quiet"), font: "11px system-ui", ticks: { show: false }, grid: { stroke: colour("rule"), width: 1 } };
    const options = {
      ...this.#size(),
      legend: { show: false },
      // uPlot would swallow a click during which the pointer moved by a pixel.
      cursor: { y: false, drag: { x: false, click: () => {} } },
      scales: { x: { time: false, range: () => [0, this.#lastStep] }, y: this.#yScale() },
      axes: [
        { ...axis, size: 20, gap: 2, grid: { show: false }, incrs: WHOLE_STEPS, values: (_, ticks) => ticks.map(number) },
        { ...axis, grid: { ...axis.grid, show: !this.isLog }, size: 56, gap: 6, space: 24, values: (_, ticks) => ticks.map((tick) => (tick === null ? "" : this.format(tick))) },
      ],
      series: [{}, ...this.#lines.map((_, index) => ({ stroke: lineColour(index), width: 1.5, spanGaps: true }))],
      hooks: { draw: [(plot) => this.#drawIntervals(plot)], setCursor: [() => this.#read()] },
    };
    this.#plot = new uPlot(options, this.#table(), this.area);
    this.#plot.over.addEventListener("click", () => this.#plot.cursor.idx !== null && this.open(this.#pointed(this.#lines[0])));
  }

  #size() {
    return { width: this.area.clientWidth, height: HEIGHT };
  }

  #table() {
    const shown = (value) => (this.isLog && value <= 0 ? null : value);
    return uPlot.join(this.#lines.map(({ points }) => [points.map(([step]) => step), points.map(([, value]) => shown(value))]));
  }

  #yScale() {
    if (this.isLog) return { distr: 3, range: (_, low, high) => uPlot.rangeLog(Math.max(low, high / 10 ** MOST_DECADES), high, 10, true) };
    const tops = () => this.#lines.flatMap((line) => [...line.notes.values()].map((note) => note.high));
    return { range: (_, low, high) => [Math.min(0, low), Math.max(0, high, ...tops()) || 1] };
  }

  #drawIntervals(plot) {
    const { ctx } = plot;
    ctx.save();
    Object.assign(ctx, { globalAlpha: 0.35, lineWidth: 5 * devicePixelRatio });
    this.#lines.forEach((line, index) => {
      ctx.strokeStyle = lineColour(index);
      for (const [step, { low, high }] of line.notes) {
        ctx.beginPath();
        for (const value of [low, high]) ctx.lineTo(plot.valToPos(step, "x", true), plot.valToPos(value, "y", true));
        ctx.stroke();
      }
    });
    ctx.restore();
  }

  // The line's point nearest to the pointer, or else its last.
  #pointed({ points, notes }) {
    const index = this.#plot.cursor.idx ?? null;
    const wanted = index === null ? Infinity : this.#plot.data[0][index];
    const nearer = (best, point) => (Math.abs(point[0] - wanted) < Math.abs(best[0] - wanted) ? point : best);
    const [step, value] = points.reduce(nearer, points.at(-1));
    return { step, value, ...notes.get(step) };
  }

  #read() {
    if (!this.#plot) return void fill(this.reading);
    const points = this.#lines.map((line) => this.#pointed(line));
    const [{ step, low, high, tasks }] = points;
    const interval = points.length === 1 && tasks && ` (${this.format(low)} to ${this.format(high)}, ${counted(tasks, "task")})`;
    fill(this.reading, quiet(`step ${number(step)} · `), points.map((point) => this.format(point.value)).join(", "), interval && quiet(interval));
  }
}

const WHOLE_STEPS = [...Array(9).keys()].flatMap((power) => [1, 2, 5].map((factor) => factor * 10 ** power));
const lineColour = (index) => colour(PALETTE[index % PALETTE.length]);

function openStep({ step }) {
  location.hash = link({ step: Math.max(1, step) });
}

function swatch(label, index) {
  const mark = el("span", {}, "● ");
  mark.style.color = lineColour(index);
  return el("span", {}, mark, label);
}

// A canvas cannot read `light-dark()`, so have the page resolve it.
function colour(name) {
  const probe = document.getElementById("colour-probe");
  probe.style.color = `var(--${name})`;
  return getComputedStyle(probe).color;
}
