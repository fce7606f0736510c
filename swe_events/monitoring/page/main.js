import { chartNodes, redrawCurves, showCurves } from "./curves.js";
import { el, fill, update } from "./dom.js";
import { drill, refresh, reset } from "./drill.js";
import { showEngines } from "./engines.js";
import { number } from "./format.js";
import { ask, link } from "./place.js";

const POLL_MS = 1000;
// A monitor that has just started finds its run within moments, so a new page asks again sooner.
const FIRST_POLLS_MS = 100;
const STARTING_MS = 5000;
// A long run's curves take a while to fetch, so they get at most this share of the time.
const CURVES_SHARE = 0.1;

const byId = (id) => document.getElementById(id);
const known = { runId: null, curves: null, curvesDueAt: 0, isFinished: false };

async function poll() {
  try {
    await show(await ask("overview", {}));
  } catch (error) {
    const gone = known.isFinished ? "The run has finished, and its monitor has stopped." : "The monitor does not answer.";
    update(byId("notices"), notice(error.status === 401 ? error.message : `${gone} To see it again: swe-events monitor RUN`));
  }
  const isStarting = !known.runId && performance.now() < STARTING_MS;
  setTimeout(poll, isStarting ? FIRST_POLLS_MS : POLL_MS);
}

async function show({ run, problems, curves }) {
  const isHalted = ["blocked", "stopped"].includes(run?.diagnosis.state);
  const alerts = (run?.alerts ?? []).filter((alert) => !(isHalted && alert.kind === "stalled_trainer"));
  const messages = [...problems, isHalted && run.diagnosis.reason, ...alerts.map((alert) => alert.message)];
  update(byId("notices"), messages.filter(Boolean).map(notice));
  if (!run) return;
  if (known.runId && known.runId !== run.run_id) reset();
  Object.assign(known, { runId: run.run_id, isFinished: run.diagnosis.state === "finished" });
  document.title = `${run.alerts.length ? "(!) " : ""}${run.name} · swe-events`;
  const progress = [`step ${number(run.step)} of ${number(run.planned_steps || null)}`, `version ${number(run.version)}`];
  update(byId("name"), run.name);
  update(byId("progress"), [...progress, run.diagnosis.state].join(" · "));
  showEngines(byId("engines"), run);
  refresh(run.step);
  if (curves !== known.curves && performance.now() >= known.curvesDueAt) {
    const started = performance.now();
    showCurves(await ask("curves", {}));
    Object.assign(known, { curves, curvesDueAt: started + (performance.now() - started) / CURVES_SHARE });
  }
}

const notice = (message) => el("p", { class: "notice" }, message);
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

function switchTheme() {
  const root = document.documentElement.dataset;
  const isDark = root.theme ? root.theme === "dark" : prefersDark.matches;
  localStorage.theme = root.theme = isDark ? "light" : "dark";
  redrawCurves();
}

if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
prefersDark.addEventListener("change", redrawCurves);
byId("theme").addEventListener("click", switchTheme);
byId("go").addEventListener("submit", (event) => {
  event.preventDefault();
  location.hash = link({ step: event.target.step.value });
});
addEventListener("hashchange", () => drill());
fill(byId("curves"), chartNodes);
// A shared link's panel opens once the charts above it have their height.
poll().then(drill);
