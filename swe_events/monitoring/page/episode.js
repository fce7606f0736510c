import { el, quiet, row } from "./dom.js";
import { counted, number, seconds } from "./format.js";
import { here, link } from "./place.js";

export function episodeView(episode) {
  const { verdict, failure, costs, turns } = episode;
  const outcome = failure ? `No reward: ${failure.reason}` : verdict ? (verdict.passed ? "Passed" : "Failed") : "Scored";
  const detail = failure?.detail || verdict?.detail;
  return [
    row(
      el("h2", {}, `Episode ${episode.id}`),
      el("b", { id: "verdict", class: verdict?.passed ? "good" : "bad" }, outcome, verdict?.rule && ` by the rule ${verdict.rule}`),
      el("span", {}, `reward ${number(episode.reward)}`),
      quiet(
        [
          `task ${episode.task_id}`,
          turns.length && counted(costs.turns, "turn"),
          costs.tool_seconds && `${seconds(costs.tool_seconds)} in tools`,
          `ended by ${episode.finish_reason}`,
        ]
          .filter(Boolean)
          .join(" · "),
      ),
    ),
    detail && block("The grader", detail),
    el("div", { id: "tokens", class: "turn" }),
    turns.map((turn, index) => turnView(turn, index, turns)),
    block("What was graded", episode.completion),
  ];
}

function turnView(turn, index, turns) {
  const isSummary = turn.kind === "summary";
  const count = turns.slice(0, index + 1).filter((each) => each.kind === turn.kind).length;
  return el(
    "div",
    { class: isSummary ? "turn summary" : "turn" },
    row(
      el("h3", {}, `${isSummary ? "Summary" : "Turn"} ${count}`),
      quiet(`${counted(turn.sampled_tokens, "token")}, ended by ${turn.finish_reason}`),
      el("a", { href: link({ ...here(), segment: turn.segment, start: undefined }) }, `segment ${turn.segment + 1}`),
    ),
    turn.inputs.map((input) => block(input.role, input.content)),
    turn.reasoning && block("reasoning", turn.reasoning),
    turn.content && block("assistant", turn.content),
    turn.tool_calls.map((call) => block(`calls ${call.name}`, call.arguments)),
  );
}

function block(label, text) {
  return el("div", {}, quiet(label), el("pre", {}, text));
}
