import { el, facts, quiet, update } from "./dom.js";
import { counted, number, percent, seconds } from "./format.js";

const ROLES = { trainer: "The trainer", rollout: "Rollouts", controller: "Weight delivery", feeder: "The feeder" };

export function showEngines(section, run) {
  update(
    section,
    card("bottleneck", "Bottleneck", bottleneck(run), lag(run)),
    card("ledger", "Trajectories", ledger(run), mishaps("Latest drops", run.latest_drops)),
    run.episodes_in_progress > 0 && card("live", `${counted(run.episodes_in_progress, "episode")} in progress`, live(run)),
    card("clusters", "Clusters", clusters(run)),
    run.dead_letters > 0 && card("dead-letters", "Dead letters", mishaps("Latest", run.latest_dead_letters)),
  );
}

function card(id, title, ...children) {
  const isWide = ["live", "clusters", "dead-letters"].includes(id);
  return el("article", { id, class: isWide ? "card wide" : "card" }, el("h2", {}, title), children);
}

function bottleneck({ bottleneck }) {
  const [role, reason] = bottleneck ? [ROLES[bottleneck.role], bottleneck.reason] : ["None", "The run has finished."];
  return el("div", {}, el("p", { class: "role" }, role), quiet(reason));
}

function lag(run) {
  return facts([
    ["Workers' lag", counted(run.tasks_lag, "task")],
    ["Trainer's lag", run.ledger ? counted(run.ledger.waiting, "episode") : "–"],
    ["Controllers' lag", counted(Math.max(0, ...run.clusters.map((each) => each.versions_behind)), "version")],
  ]);
}

function ledger({ ledger, skimmed_share, dead_letters }) {
  const counts = ledger && [
    ["Produced", ledger.produced],
    ["Trained", ledger.trained],
    ["Waiting", ledger.waiting],
    ...Object.entries(ledger.dropped).map(([reason, count]) => [`Dropped as ${reason}`, count]),
  ];
  return [
    !ledger && quiet(`Counting: ${percent(skimmed_share)}`),
    facts([...(counts ?? []), ["Dead letters", dead_letters]].map(([name, count]) => [name, number(count)])),
  ];
}

function mishaps(title, latest) {
  const lines = latest.map(({ what, why }) => el("p", {}, quiet(`${what} `), why));
  return latest.length > 0 && el("div", { class: "scroll" }, el("h3", {}, title), lines);
}

const line = (tag, cells) => el("tr", {}, cells.map((cell) => el(tag, {}, cell)));

function live({ longest_in_progress }) {
  const lines = longest_in_progress.map(({ group, index, task_id, turns, at, action }) =>
    line("td", [`${group}-${index}`, task_id, number(turns), new Date(1000 * at).toLocaleTimeString(), quiet(action)]),
  );
  const heading = line("th", ["Episode", "Task", "Turns", "Latest turn", "Its action"]);
  return el("div", { class: "scroll" }, el("table", {}, heading, lines));
}

function clusters(run) {
  if (!run.clusters.length) return quiet("No controller has reported yet.");
  const lines = run.clusters.map((cluster) => [
    line("td", [
      el("b", {}, cluster.name),
      number(cluster.version),
      "",
      cluster.versions_behind ? `${counted(cluster.versions_behind, "version")} behind` : el("span", { class: "good" }, "current"),
    ]),
    cluster.engines.map(({ url, version, pause_s, error }) =>
      line("td", [quiet(url), number(version), seconds(pause_s), el("span", { class: "bad" }, error)]),
    ),
  ]);
  const heading = line("th", ["Cluster and engine", "Version", "Last pause", "State"]);
  return el("div", { class: "scroll" }, el("table", {}, heading, lines));
}
