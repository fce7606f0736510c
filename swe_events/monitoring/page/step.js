import { el, facts, quiet, row } from "./dom.js";
import { counted, number } from "./format.js";
import { chips, heading, taskLink } from "./parts.js";
import { link } from "./place.js";

export function stepView(page) {
  const { step, metrics, start, stop, episodes } = page;
  return [
    heading(
      `Step ${number(step)}`,
      step > 1 && el("a", { id: "previous-step", href: link({ step: step - 1 }) }, "Previous"),
      !page.is_last && el("a", { id: "next-step", href: link({ step: step + 1 }) }, "Next"),
    ),
    page.skipped && el("p", { class: "bad" }, `Skipped: ${page.skipped}`),
    metrics
      ? facts([
          ["Reward", number(metrics.reward)],
          ["Gradient norm", number(metrics.grad_norm)],
          ["KL mismatch", number(metrics.kl_mismatch)],
        ])
      : quiet("The trainer is at this step."),
    metrics && !page.is_final && quiet("Its episodes are not all indexed yet."),
    page.groups.map(({ group, task_id, episodes }) =>
      el("div", {}, row(el("h3", {}, taskLink(task_id)), quiet(`group ${group}`)), chips(episodes)),
    ),
    row(
      quiet(stop - start < episodes ? `${start + 1} to ${stop} of ${counted(episodes, "episode")}` : counted(episodes, "episode")),
      start > 0 && el("a", { href: link({ step }) }, "First"),
      stop < episodes && el("a", { href: link({ step, from: stop }) }, "More"),
    ),
  ];
}
