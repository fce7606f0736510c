import { el, fill, quiet, row } from "./dom.js";
import { number, percent } from "./format.js";
import { here, link } from "./place.js";

const heat = (share) => `color-mix(in srgb, var(--heat) ${Math.round(100 * Math.min(1, share))}%, transparent)`;
const hue = (version) => `color-mix(in srgb, hsl(${(210 + version * 137) % 360} 80% 55%) 28%, transparent)`;

const COLOURINGS = {
  log_prob: { title: "log-prob", shade: (value) => heat(Math.sqrt(-Math.min(0, value) / 5)), legend: () => [0, -0.5, -2, -5] },
  keep_set: { title: "keep-set size", shade: (size) => heat(Math.log2(size) / 8), legend: () => [1, 4, 32, 256] },
  version: { title: "weight version", shade: hue, legend: (values) => [...new Set(values)] },
};
let colouring = "log_prob";

export function tokenView(page, segments, segment) {
  const [legend, detail] = [row(), el("p", { id: "token" }, quiet("Point at a token. Grey ones were not sampled."))];
  const nodes = page.tokens.map((token, index) => {
    const kinds = ["token", "log_prob" in token && "sampled", /^\n+$/.test(token.text) && "newline"];
    const describe = () => fill(detail, describeToken(token, page.start + index));
    return el("span", { class: kinds.filter(Boolean).join(" "), pointerenter: describe, click: describe }, token.text);
  });

  function paint() {
    const { shade, legend: samples } = COLOURINGS[colouring];
    const shaded = (node, value) => (node.style.setProperty("--shade", value === null ? "none" : shade(value)), node);
    const values = page.tokens.map((token) => token[colouring] ?? null);
    nodes.forEach((node, index) => shaded(node, values[index]));
    const known = values.filter((value) => value !== null);
    const swatches = samples(known).map((value) => shaded(el("span", { class: "swatch" }, number(value)), value));
    fill(legend, known.length ? swatches : quiet("not recorded here"));
  }

  const colourBy = select("Colour by", Object.entries(COLOURINGS).map(([key, { title }]) => [key, title]), colouring, (key) => {
    colouring = key;
    paint();
  });
  const choices = segments.map((each, index) => [index, `segment ${index + 1}, ${number(each.sampled)} sampled`]);
  const open = (index) => (location.hash = link({ ...here(), segment: index, start: undefined }));
  const box = el("div", { class: "tokens" }, nodes);
  paint();
  // A long prompt would hide what was sampled.
  requestAnimationFrame(() => (box.scrollTop = (box.querySelector(".sampled")?.offsetTop ?? 0) - box.clientHeight / 3));
  return [
    row(el("h3", {}, "Tokens"), segments.length > 1 && select("Segment", choices, segment, open), colourBy, legend, pager(page)),
    box,
    detail,
  ];
}

function describeToken(token, place) {
  const parts = [`token ${number(place)}`, `id ${token.id}`];
  if ("log_prob" in token) {
    parts.push(`log-prob ${number(token.log_prob)} (${percent(Math.exp(token.log_prob))})`);
    parts.push(`keep-set ${number(token.keep_set)}`, `version ${token.version}`);
  }
  return [el("b", {}, el("bdi", {}, JSON.stringify(token.text))), ` · ${parts.join(" · ")}`];
}

function select(label, choices, chosen, choose) {
  const options = choices.map(([value, text]) => el("option", { value, selected: value === chosen && "" }, text));
  return el("select", { "aria-label": label, change: (event) => choose(event.target.value) }, options);
}

function pager({ start, total, page }) {
  const to = (place, text) => el("a", { href: link({ ...here(), start: place }) }, text);
  return total > page && [
    quiet(`${number(start)} to ${number(Math.min(total, start + page) - 1)} of ${number(total)}`),
    start > 0 && to(Math.max(0, start - page), "Earlier"),
    start + page < total && to(start + page, "Later"),
  ];
}
