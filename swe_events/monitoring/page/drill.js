// Opens what the address names: a list (a step, a search, a task and so on), an episode, and a stretch of its tokens.

import { el, fill, quiet } from "./dom.js";
import { episodeView } from "./episode.js";
import { dropsView, evaluationView, incidentsView, taskView } from "./lists.js";
import { ask, here } from "./place.js";
import { FILTERS, searchView } from "./search.js";
import { stepView } from "./step.js";
import { tokenView } from "./tokens.js";

const PICK_AN_EPISODE = "Pick an episode to read it.";
// By panel: its node, what it was asked, and whether its answer may still change.
const shown = {};
let lastStep;

export async function drill() {
  const { episode: id, segment, start } = here();
  const list = listOf(here());
  const section = document.getElementById("drill");
  const wasHidden = section.hidden;
  section.hidden = !list && !id;
  section.className = list?.isWide ? "wide" : "";
  document.getElementById("list").hidden = !list;
  const isAnotherEpisode = id && shown.episode?.key !== JSON.stringify(["episode", { id }]);
  const listed = show("list", list).then(markEpisode);
  const episode = await show("episode", id && { route: "episode", question: { id }, view: episodeView }, PICK_AN_EPISODE);
  let target = isAnotherEpisode ? "episode" : wasHidden && !section.hidden && "drill";
  if (episode?.segments.length && here().episode === id) {
    const view = (page) => tokenView(page, episode.segments, Number(segment ?? 0));
    await show("tokens", { route: "tokens", question: { id, segment, start }, view });
    if (segment !== undefined || start !== undefined) target = "tokens";
  }
  await listed;
  if (target) document.getElementById(target)?.scrollIntoView({ block: "nearest" });
}

// Asks again for what was unfinished or could not be read. What does not exist is asked for once a step.
export function refresh(step) {
  for (const [part, panel] of Object.entries(shown)) {
    if (panel.retry === "soon" || (panel.retry === "next step" && step !== lastStep)) load(part, panel);
  }
  lastStep = step;
}

// Another run is served at this address, so nothing that is shown holds.
export function reset() {
  for (const part of Object.keys(shown)) delete shown[part];
  drill();
}

function listOf(place) {
  const start = place.from;
  if (place.step) return { route: "step", question: { step: place.step, start }, view: stepView };
  if (place.evaluation) return { route: "evaluation", question: { version: place.evaluation, start }, view: evaluationView };
  if (place.history) return { route: "task", question: { id: place.history }, view: taskView, isWide: true };
  if (place.list === "drops") return { route: "drops", question: { start }, view: dropsView, isWide: true };
  if (place.list === "incidents") return { route: "incidents", question: { start }, view: incidentsView, isWide: true };
  if (place.list !== "episodes") return undefined;
  const question = Object.fromEntries([...FILTERS, "sort", "order"].map((name) => [name, place[name]]));
  return { route: "search", question: { ...question, start }, view: searchView, isWide: true };
}

function show(part, wanted, invitation) {
  const node = document.getElementById(part);
  const key = JSON.stringify(wanted && [wanted.route, wanted.question]);
  const before = shown[part];
  if (before?.node === node && before.key === key) return before.answer;
  const panel = (shown[part] = { node, key, ...wanted });
  // A list stays while its next page loads, which keeps the keyboard's focus in it.
  if (!(part === "list" && wanted && before?.route === wanted.route)) fill(node, quiet(wanted ? "Reading the log…" : invitation));
  return (panel.answer = wanted ? load(part, panel) : Promise.resolve());
}

async function load(part, panel) {
  const hadFailed = panel.hasFailed;
  panel.retry = undefined;
  try {
    const page = await ask(panel.route, panel.question);
    if (shown[part] !== panel) return undefined;
    const text = JSON.stringify(page);
    if (text !== panel.text || hadFailed) fillKeepingFocus(panel.node, panel.view(page));
    Object.assign(panel, { text, hasFailed: false, answer: Promise.resolve(page) });
    panel.retry = page.is_final === false ? "soon" : page.is_last ? "next step" : undefined;
    markEpisode();
    if (hadFailed && part === "episode") drill();
    return page;
  } catch (error) {
    if (shown[part] !== panel) return undefined;
    fill(panel.node, el("p", { class: "bad" }, error.message), el("a", { href: "#" }, "Close"));
    const isAbsent = error.status === 404 && !error.message.includes("not indexed yet");
    Object.assign(panel, { hasFailed: true, retry: error.status === 400 ? undefined : isAbsent ? "next step" : "soon" });
    return undefined;
  }
}

function fillKeepingFocus(node, children) {
  const focused = node.contains(document.activeElement) && document.activeElement.id;
  fill(node, children);
  if (focused) (document.getElementById(focused) ?? node.querySelector("a[href]"))?.focus();
}

function markEpisode() {
  for (const chip of document.querySelectorAll("[data-episode]")) {
    chip.ariaCurrent = chip.dataset.episode === here().episode ? "true" : null;
  }
}
