// Opens what the address names: a step, one of its episodes, and a stretch of that one's tokens.

import { el, fill, quiet } from "./dom.js";
import { episodeView } from "./episode.js";
import { ask, here } from "./place.js";
import { stepView } from "./step.js";
import { tokenView } from "./tokens.js";

const shown = {};
const failed = new Set();

export async function drill() {
  const { step, from, episode: id, segment = 0, start } = here();
  const section = document.getElementById("drill");
  const wasHidden = section.hidden;
  section.hidden = !step && !id;
  if (wasHidden) section.scrollIntoView({ block: "nearest" });
  const steps = show("step", step && { step, start: from }, stepView, "Pick a point on a curve.").then(markEpisode);
  const episode = await show("episode", id && { id }, episodeView, "Pick an episode: each chip is one, with its reward.");
  if (episode?.segments.length && here().episode === id) {
    await show("tokens", { id, segment, start }, (page) => tokenView(page, episode.segments, Number(segment)));
  }
  await steps;
}

// A step that has not come yet, or a log that was away, may be there now.
export function retry() {
  if (!failed.size) return;
  for (const part of failed) shown[part].key = null;
  drill();
}

function show(part, question, view, invitation) {
  const [node, key] = [document.getElementById(part), JSON.stringify(question)];
  if (shown[part]?.node === node && shown[part].key === key) return shown[part].answer;
  const isRetry = failed.delete(part) && shown[part].key === null;
  const asked = (shown[part] = { node, key });
  if (!isRetry) fill(node, quiet(question ? "Reading the log…" : invitation));
  asked.answer = (async () => {
    try {
      const page = question && (await ask(part, question));
      if (page && shown[part] === asked) fill(node, view(page));
      return page;
    } catch (error) {
      if (shown[part] !== asked) return;
      fill(node, el("p", { class: "bad" }, error.message), el("a", { href: "#" }, "Close"));
      failed.add(part);
    }
  })();
  return asked.answer;
}

function markEpisode() {
  for (const chip of document.querySelectorAll("[data-episode]")) {
    chip.ariaCurrent = chip.dataset.episode === here().episode ? "true" : null;
  }
}
