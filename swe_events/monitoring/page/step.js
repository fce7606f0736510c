import { el, facts, quiet, row } from "./dom.js";
import { counted, number } from "./format.js";
import { link } from "./place.js";

export function stepView(page) {
  const { step, metrics, start, stop, episodes } = page;
  return [
    row(
      el("h2", {}, `Step ${number(step)}`),
      el("a", { class: "end", href: step > 1 && link({ step: step - 1 }) }, step > 1 && "Previous"),
      el("a", { href: link({ step: step + 1 }) }, "Next"),
      el("a", { href: "#" }, "Close"),
    ),
    page.skipped && el("p", { class: "bad" }, `Skipped: ${page.skipped}`),
    metrics
      ? facts([
          ["Reward", number(metrics.reward)],
          ["Gradient norm", number(metrics.grad_norm)],
          ["KL mismatch", number(metrics.kl_mismatch)],
        ])
      : quiet("The trainer is at this step."),
    page.groups.map((group) => groupView(group, { step, from: start || undefined })),
    row(
      quiet(stop - start < episodes ? `${start + 1} to ${stop} of ${counted(episodes, "episode")}` : counted(episodes, "episode")),
      start > 0 && el("a", { href: link({ step }) }, "First"),
      stop < episodes && el("a", { href: link({ step, from: stop }) }, "More"),
    ),
  ];
}

function groupView({ group, task_id, episodes }, place) {
  const chips = episodes.map((episode) => {
    const shaped = episode.shaped_reward ?? episode.reward;
    const title = [
      `${episode.passed ? "Passed" : "Failed"}, ${counted(episode.sampled_tokens, "token")}, ${episode.finish_reason}`,
      shaped !== episode.reward ? `, shaped to ${number(shaped)}` : "",
      `\n${episode.excerpt}`,
    ].join("");
    const attributes = { href: link({ ...place, episode: episode.id }), "data-episode": episode.id, title };
    return el("a", { ...attributes, class: episode.passed ? "good" : "bad" }, number(episode.reward));
  });
  return el("div", {}, row(el("h3", {}, task_id), quiet(`group ${group}`)), el("div", { class: "episodes" }, chips));
}
