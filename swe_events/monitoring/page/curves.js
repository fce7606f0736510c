// The grid of charts. A curve called `family/name`, and the same curve of each compared run, is one line of a chart.

import { Chart } from "./chart.js";
import { bytes, percent, seconds } from "./format.js";
import { link } from "./place.js";

function openEvaluation({ version }) {
  location.hash = link({ evaluation: version });
}

const HELD_OUT = { format: percent, empty: "No evaluation yet", open: openEvaluation };
const CHARTS = [
  { name: "reward", title: "Reward" },
  { name: "held_out", title: "Held-out pass rate", ...HELD_OUT },
  { name: "entropy", title: "Entropy" },
  { name: "kl_mismatch", title: "KL mismatch", isLog: true },
  { name: "set_reward", title: "Reward by task set", isOptional: true },
  { name: "set_held_out", title: "Held-out by task set", ...HELD_OUT, isOptional: true },
  { name: "set_share", title: "Share of each task set", format: percent, isOptional: true },
  { name: "reward_part", title: "Parts of the reward", isOptional: true },
  { name: "staleness", title: "Staleness, in steps" },
  { name: "throughput", title: "Tokens a second", empty: "From the second step" },
  { name: "delta_bytes", title: "Delta size", format: bytes, empty: "No delta yet" },
  { name: "pause", title: "Longest pause", format: seconds, empty: "No update yet" },
].map((options) => ({ ...options, chart: new Chart(options) }));

export const chartNodes = CHARTS.map(({ chart }) => chart.node);

export function showCurves(runs) {
  const lastStep = Math.max(0, ...runs.flatMap((run) => Object.values(run.curves).map((points) => points.at(-1)[0])));
  for (const { name, chart, isOptional } of CHARTS) {
    const lines = runs.flatMap((run) => linesOf(run, name, runs.length > 1));
    chart.node.hidden = Boolean(isOptional) && !lines.length;
    chart.draw(lines, lastStep);
  }
}

export function redrawCurves() {
  for (const { chart } of CHARTS) chart.draw();
}

function linesOf(run, family, namesRun) {
  return Object.entries(run.curves)
    .filter(([curve]) => curve.split("/")[0] === family)
    .map(([curve, points]) => ({
      label: [namesRun && run.name, curve.slice(family.length + 1)].filter(Boolean).join(" "),
      points,
      notes: new Map(run.held_out.filter((note) => note.curve === curve).map((note) => [note.step, note])),
    }));
}
