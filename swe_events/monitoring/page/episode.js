// An episode: its outcome, what was graded, its turns as a transcript, and a place for its tokens.

import { el, quiet, row } from "./dom.js";
import { counted, number, seconds } from "./format.js";
import { isDropped, stepLink, taskLink } from "./parts.js";
import { here, link } from "./place.js";

// Of a longer episode, only the first and the last turns start open.
const OPEN_TURNS = 6;
const DIFF_KINDS = { "+": "good", "-": "bad", "@": "quiet" };

export function episodeView(episode) {
  const { verdict, failure, costs, turns } = episode;
  const detail = failure?.detail || verdict?.detail;
  const parts = Object.entries(episode.reward_parts).map(([name, value]) => `${name} ${number(value)}`);
  const notes = [
    isDropped(episode.outcome) ? `dropped as ${episode.outcome}` : episode.step ? ["step ", stepLink(episode.step)] : episode.outcome,
    ["task ", taskLink(episode.task_id)],
    counted(episode.tokens, "sampled token"),
    turns.length > 0 && counted(costs.turns, "turn"),
    costs.tool_seconds > 0 && `${seconds(costs.tool_seconds)} in tools`,
    `ended by ${episode.finish_reason}`,
  ];
  const counts = { reply: 0, summary: 0 };
  const isOpen = (index) => index < OPEN_TURNS / 2 || index >= turns.length - OPEN_TURNS / 2;
  return [
    row(
      el("h2", {}, `Episode ${episode.id}`),
      el("b", { id: "verdict", class: verdict?.passed ? "good" : "bad" }, outcomeOf(episode)),
      el("span", {}, `reward ${number(episode.reward)}`, parts.length > 0 && ` (${parts.join(", ")})`),
      quiet(notes.filter(Boolean).map((note, index) => [index > 0 && " · ", note])),
    ),
    detail && block("The grader", detail),
    verdict?.failing_tests.length > 0 && block("Failing tests", verdict.failing_tests.join("\n")),
    !turns.length && episode.prompt && block("The prompt", episode.prompt),
    episode.completion.startsWith("diff --git ") ? block("The final diff", diff(episode.completion)) : block("What was graded", episode.completion),
    turns.length > 0 && row(el("h3", {}, "Transcript"), turns.length > OPEN_TURNS && el("button", { click: openAllTurns }, "Open all turns")),
    turns.map((turn, index) => turnView(turn, ++counts[turn.kind], isOpen(index), episode.segments.length > 0)),
    episode.segments.length > 0 && el("div", { id: "tokens", class: "turn" }),
  ];
}

function outcomeOf({ failure, verdict }) {
  if (failure) return `No reward: ${failure.reason}`;
  if (verdict?.rule) return `Failed by the rule ${verdict.rule}`;
  // Only a user's own reward gives no reason.
  return !verdict ? "Scored" : verdict.passed ? "Passed" : verdict.detail ? "Failed" : "Not a pass, which takes a reward of 1";
}

function turnView(turn, count, isOpen, hasTokens) {
  const isSummary = turn.kind === "summary";
  const action = turn.tool_calls.length ? `${turn.tool_calls[0].name} ${turn.tool_calls[0].arguments}` : turn.content;
  const showTokens = () => document.getElementById("tokens").scrollIntoView({ block: "nearest" });
  const segment = link({ ...here(), segment: turn.segment, start: undefined });
  return el(
    "details",
    { class: isSummary ? "turn summary" : "turn", open: isOpen && "" },
    el("summary", {}, el("b", {}, `${isSummary ? "Summary" : "Turn"} ${count} `), quiet(action.slice(0, 200))),
    turn.inputs.map((input) => block(input.role, input.content)),
    turn.reasoning && block("reasoning", turn.reasoning),
    turn.content && block("assistant", turn.content),
    turn.tool_calls.map((call) => block(`calls ${call.name}`, argumentsOf(call))),
    row(
      quiet(`${counted(turn.sampled_tokens, "token")}, ended by ${turn.finish_reason}`),
      hasTokens && el("a", { href: segment, click: showTokens }, `segment ${turn.segment + 1}`),
    ),
  );
}

// A command or an edit reads better without JSON's escapes.
function argumentsOf(call) {
  try {
    const entries = Object.entries(JSON.parse(call.arguments));
    return entries.map(([name, value]) => `${name}: ${typeof value === "string" ? value : JSON.stringify(value)}`).join("\n");
  } catch {
    return call.arguments;
  }
}

function openAllTurns() {
  for (const turn of document.querySelectorAll("#episode details")) turn.open = true;
}

function diff(text) {
  return text.split(/^/m).map((line) => el("span", { class: DIFF_KINDS[line[0]] }, line));
}

function block(label, text) {
  return el("div", {}, quiet(label), el("pre", {}, text));
}
