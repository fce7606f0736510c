// What the lists have in common.

import { el, quiet, row } from "./dom.js";
import { counted, number } from "./format.js";
import { inList, link } from "./place.js";

export const isDropped = (outcome) => !["trained", "waiting", "held out", undefined].includes(outcome);
export const taskLink = (id) => el("a", { href: link({ history: id }) }, id);
export const stepLink = (step) => (step ? el("a", { href: link({ step }) }, number(step)) : "–");
export const time = (at) => new Date(1000 * at).toLocaleString();

export function heading(title, ...more) {
  return row(el("h2", {}, title), el("span", { class: "end" }), more, el("a", { href: "#" }, "Close"));
}

export function table(headings, rows) {
  const line = (tag, cells) => el("tr", {}, cells.map((cell) => el(tag, {}, cell)));
  return el("table", {}, line("th", headings), rows.map((cells) => line("td", cells)));
}

export function chips(episodes) {
  return el("div", { class: "episodes" }, episodes.map(chip));
}

export function chip(episode) {
  const shaped = episode.shaped_reward ?? episode.reward;
  const title = [
    `${counted(episode.tokens, "token")}, ended by ${episode.finish_reason}`,
    shaped !== episode.reward ? `, shaped to ${number(shaped)}` : "",
    isDropped(episode.outcome) ? `, dropped as ${episode.outcome}` : "",
    `\n${episode.excerpt ?? ""}`,
  ].join("");
  const kind = isDropped(episode.outcome) ? "dropped" : episode.passed ? "good" : "bad";
  const attributes = { href: inList({ episode: episode.id }), "data-episode": episode.id, title, class: `chip ${kind}` };
  return el("a", attributes, number(episode.reward));
}

export function pager({ start, page, total, has_more, rows }, noun) {
  const range = rows.length && rows.length < total ? `${number(start + 1)} to ${number(start + rows.length)} of ` : "";
  return row(
    quiet(`${range}${has_more ? "over " : ""}${counted(total, noun)}`),
    start > 0 && el("a", { id: "previous-page", href: inList({ from: Math.max(0, Math.min(start, total) - page) }) }, "Previous"),
    start + page < total && el("a", { id: "next-page", href: inList({ from: start + page }) }, "Next"),
  );
}
