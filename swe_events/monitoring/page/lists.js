// The views of one task, one evaluation, the drops and the incidents.

import { Chart } from "./chart.js";
import { el, facts, quiet, row } from "./dom.js";
import { counted, number, percent } from "./format.js";
import { chips, heading, pager, stepLink, table, time } from "./parts.js";
import { here, link } from "./place.js";

export function taskView(groups) {
  const trained = groups.filter((group) => group.step);
  const charts = [["reward", "Mean reward"], ["tokens", "Mean tokens"]].map(([name, title]) => {
    const chart = new Chart({ name: `task-${name}`, title, empty: "Not trained on yet" });
    const points = [...new Map(trained.map((group) => [group.step, group[name]]))].sort(([a], [b]) => a - b);
    requestAnimationFrame(() => chart.draw(points.length ? [{ points, notes: new Map() }] : [], points.at(-1)?.[0]));
    return chart.node;
  });
  const rows = groups.map((group) => [stepLink(group.step), number(group.reward), chips(group.episodes)]);
  return [
    heading(`Task ${here().history}`, groups[0]?.task_set && quiet(`of the set ${groups[0].task_set}`)),
    groups.length ? [el("div", { class: "pair" }, charts), table(["Step", "Reward", "Episodes"], rows.reverse())] : quiet("No episode was sampled for training on it."),
  ];
}

export function evaluationView(page) {
  const { evaluation } = page;
  const rate = ({ pass_rate, low, high, tasks }) => `${percent(pass_rate)} (${percent(low)} to ${percent(high)}), ${counted(tasks, "task")}`;
  const others = { ...evaluation.sets, ...(evaluation.unseen && { Unseen: evaluation.unseen }) };
  return [
    heading(`Held out, version ${number(evaluation.version)}`),
    facts([
      ["Pass rate", rate(evaluation)],
      ["Greedy", percent(evaluation.greedy_pass_rate)],
      ...Object.entries(others).map(([name, each]) => [name, rate(each)]),
    ]),
    quiet(page.total ? "Each task's first episode is the greedy one." : "Its episodes were not stored."),
    page.rows.map((task) => el("div", {}, row(el("h3", {}, task.task_id), task.split === "unseen" && quiet("unseen")), chips(task.episodes))),
    pager(page, "task"),
  ];
}

export function dropLink(drop) {
  const title = `group ${drop.group}`;
  return drop.episodes ? el("a", { href: link({ list: "episodes", group: drop.group }) }, title) : title;
}

export function dropsView(page) {
  const rows = page.rows.map((drop) => [dropLink(drop), drop.reason, number(drop.episodes), quiet(drop.detail)]);
  return [heading("Drops"), pager(page, "drop"), table(["Group", "Reason", "Episodes", "Detail"], rows)];
}

export function incidentsView(page) {
  const rows = page.rows.map((incident) => [time(incident.at), incident.service, incident.kind, incident.detail]);
  return [heading("Incidents"), pager(page, "incident"), table(["When", "Service", "Kind", "Detail"], rows)];
}
