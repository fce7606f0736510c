// The cards under the curves: the diagnosis, the ledger, incidents, episodes in progress and the engines.

import { el, facts, quiet, update } from "./dom.js";
import { counted, number, percent, seconds } from "./format.js";
import { dropLink } from "./lists.js";
import { table, time } from "./parts.js";
import { link } from "./place.js";

const ROLES = {
  trainer: "The trainer",
  rollout: "Rollout workers",
  engines: "Engines",
  sandboxes: "Sandboxes",
  controller: "Weight delivery",
  feeder: "The feeder",
  store: "The store",
};

export function showEngines(section, run) {
  update(
    section,
    card("bottleneck", "Bottleneck", bottleneck(run.diagnosis), lag(run)),
    card("ledger", "Trajectories", ledger(run), latest("drops", run.drops, (drop) => [dropLink(drop), ` ${drop.reason} `, quiet(drop.detail)])),
    run.episodes_in_progress > 0 && card("live", `${counted(run.episodes_in_progress, "episode")} in progress`, live(run)),
    card("clusters", "Clusters", clusters(run)),
    run.incidents.total > 0 && card("incidents", "Incidents", latest("incidents", run.incidents, (each) => [quiet(`${time(each.at)} `), each.detail])),
  );
}

function card(id, title, ...children) {
  const isWide = ["live", "clusters", "incidents"].includes(id);
  return el("article", { id, class: isWide ? "card wide" : "card" }, el("h2", {}, title), children);
}

function bottleneck({ role, reason }) {
  return el("div", {}, el("p", { class: "role" }, ROLES[role] ?? "None"), quiet(reason));
}

function lag(run) {
  const serving = run.clusters.filter((cluster) => cluster.version !== null);
  return facts([
    ["Workers' lag", counted(run.tasks_lag, "task")],
    ["Trainer's lag", run.ledger ? counted(run.ledger.waiting, "episode") : "–"],
    ["Controllers' lag", serving.length ? counted(Math.max(...serving.map((each) => each.versions_behind)), "version") : "–"],
  ]);
}

function ledger({ ledger, indexed_share, dead_letters }) {
  const searched = (title, outcome, count) => [el("a", { href: link({ list: "episodes", outcome }) }, title), count];
  const counts = ledger && [
    searched("Produced", undefined, ledger.produced),
    searched("Trained", "trained", ledger.trained),
    searched("Waiting", "waiting", ledger.waiting),
    ...Object.entries(ledger.dropped).map(([reason, count]) => searched(`Dropped as ${reason}`, reason, count)),
  ];
  return [
    !ledger && quiet(`Indexing: ${percent(indexed_share)}`),
    facts([...(counts ?? []), ["Dead letters", dead_letters]].map(([name, count]) => [name, number(count)])),
  ];
}

function latest(list, { rows, total }, describe) {
  const all = el("a", { href: link({ list }) }, `All ${number(total)} ${list}`);
  return total > 0 && el("div", { class: "scroll" }, rows.map((each) => el("p", {}, describe(each))), all);
}

function live({ longest_in_progress }) {
  const rows = longest_in_progress.map(({ group, index, task_id, turns, at, action }) => [
    `${group}-${index}`, task_id, number(turns), new Date(1000 * at).toLocaleTimeString(), quiet(action),
  ]);
  return el("div", { class: "scroll" }, table(["Episode", "Task", "Turns", "Latest turn", "Its action"], rows));
}

function clusters(run) {
  if (!run.clusters.length) return quiet("No controller has reported yet.");
  const rows = run.clusters.flatMap((cluster) => [
    [el("b", {}, cluster.name), number(cluster.version), "", stateOf(cluster, run.diagnosis.state)],
    ...cluster.engines.map(({ url, version, pause_s, error }) => [quiet(url), number(version), seconds(pause_s), el("span", { class: "bad" }, error)]),
  ]);
  return el("div", { class: "scroll" }, table(["Cluster and engine", "Version", "Last pause", "State"], rows));
}

function stateOf({ version, versions_behind }, runState) {
  if (runState === "stopped") return quiet("stopped");
  if (version === null) return el("span", { class: "bad" }, "serves no version");
  return versions_behind ? `${counted(versions_behind, "version")} behind` : el("span", { class: "good" }, "current");
}
