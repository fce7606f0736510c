import { el, fill, quiet, row } from "./dom.js";
import { number } from "./format.js";
import { link } from "./place.js";

const LEFT = 50, RIGHT = 6, TOP = 8, BOTTOM = 18;
const MOST_DOTS = 30;
// The first steps have no staleness, and their mismatch of 1e-12 would flatten all the rest.
const MOST_DECADES = 4;

export class Chart {
  values = new Map();
  #points = [];
  #lastStep = 1;
  #chosen;

  constructor({ name, title, format = number, isLog = false, empty = "No steps yet" }) {
    Object.assign(this, { format, isLog, empty });
    this.reading = el("output", { class: "end" });
    this.cursor = el("circle", { class: "dot", r: 0 });
    this.svg = el("svg", {
      role: "img",
      "aria-label": `${title} by step`,
      pointermove: (event) => this.#point(this.#nearest(event)),
      pointerleave: () => this.#point(),
      click: (event) => this.#open(this.#nearest(event)),
    });
    this.node = el("figure", { class: "card chart", id: name }, row(el("h2", {}, title), this.reading), this.svg);
    new ResizeObserver(() => this.draw()).observe(this.svg);
  }

  draw(lastStep = this.#lastStep, chosen = this.#chosen) {
    [this.#lastStep, this.#chosen] = [Math.max(1, lastStep), chosen];
    this.#points = [...this.values].sort(([a], [b]) => a - b);
    const { width, height } = this.svg.getBoundingClientRect();
    if (!this.#points.length) {
      fill(this.reading);
      return void fill(this.svg, el("text", { x: width / 2, y: height / 2, "text-anchor": "middle" }, this.empty));
    }
    const { ticks, share } = (this.isLog ? logAxis : linearAxis)(this.#points.map(([, value]) => value));
    this.x = (step) => LEFT + ((width - LEFT - RIGHT) * step) / this.#lastStep;
    this.y = (value) => height - BOTTOM - (height - TOP - BOTTOM) * share(value);
    const placed = this.#points.map(([step, value]) => [this.x(step), this.y(value)]);
    fill(
      this.svg,
      ticks.map((tick) => [
        el("line", { class: "grid", x1: LEFT, x2: width - RIGHT, y1: this.y(tick), y2: this.y(tick) }),
        el("text", { x: LEFT - 6, y: this.y(tick) + 4, "text-anchor": "end" }, this.format(tick)),
      ]),
      el("text", { x: LEFT, y: height - 3 }, "0"),
      el("text", { x: width - RIGHT, y: height - 3, "text-anchor": "end" }, `step ${number(this.#lastStep)}`),
      chosen > 0 && el("line", { class: "chosen", x1: this.x(chosen), x2: this.x(chosen), y1: 0, y2: height - BOTTOM }),
      el("path", { class: "line", d: `M${placed.map((point) => point.map((each) => each.toFixed(1))).join("L")}` }),
      placed.length <= MOST_DOTS && placed.map(([cx, cy]) => el("circle", { class: "dot", cx, cy, r: 2 })),
      this.cursor,
    );
    this.#point(this.pointed);
  }

  // Where many steps share a pixel, height decides, so a spike can be picked.
  #nearest(event) {
    const box = this.svg.getBoundingClientRect();
    const [x, y] = [event.clientX - box.left, event.clientY - box.top];
    const distance = ([step, value]) => Math.max(2, Math.abs(this.x(step) - x)) + Math.abs(this.y(value) - y) / 1000;
    return this.#points.reduce((best, point) => (distance(point) < distance(best) ? point : best), this.#points[0]);
  }

  #point(point) {
    this.pointed = point;
    if (!this.#points.length) return;
    const [step, value] = point ?? this.#points.at(-1);
    fill(this.reading, point && quiet(`step ${number(step)} · `), this.format(value));
    for (const [name, to] of [["cx", this.x(step)], ["cy", this.y(value)], ["r", point ? 4 : 0]]) {
      this.cursor.setAttribute(name, to);
    }
  }

  #open(point) {
    if (point) location.hash = link({ step: Math.max(1, point[0]) });
  }
}

const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);

function linearAxis(values) {
  const [low, high] = [Math.min(0, least(values)), Math.max(0, most(values))];
  const wanted = (high - low || 1) / 3;
  const unit = 10 ** Math.floor(Math.log10(wanted));
  const gap = unit * [1, 2, 5, 10].find((factor) => factor * unit >= wanted * (1 - 1e-9));
  const first = Math.floor(low / gap);
  const count = Math.max(1, Math.ceil(high / gap) - first);
  return {
    ticks: Array.from({ length: count + 1 }, (_, index) => (first + index) * gap),
    share: (value) => (value / gap - first) / count,
  };
}

function logAxis(values) {
  const positive = values.filter((value) => value > 0);
  if (!positive.length) return linearAxis(values);
  const high = Math.ceil(Math.log10(most(positive)));
  const decades = Math.min(MOST_DECADES, Math.max(1, high - Math.floor(Math.log10(least(positive)))));
  const gap = Math.ceil(decades / 3);
  const count = Math.ceil(decades / gap);
  const low = high - count * gap;
  return {
    ticks: Array.from({ length: count + 1 }, (_, index) => Number(`1e${low + index * gap}`)),
    share: (value) => (value > 10 ** low ? (Math.log10(value) - low) / (count * gap) : 0),
  };
}
