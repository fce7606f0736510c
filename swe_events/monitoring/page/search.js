// Search, sort and filter over all episodes.

import { el, quiet } from "./dom.js";
import { number } from "./format.js";
import { chip, heading, pager, stepLink, table, taskLink } from "./parts.js";
import { here, inList } from "./place.js";

const TYPED = { text: "Words", task: "Task" };
const NUMBERS = { group: "Group", min_reward: "Reward from", max_reward: "Reward to", min_tokens: "Tokens from", max_tokens: "Tokens to" };
const CHOSEN = { task_set: "Set", outcome: "Outcome", finish_reason: "Ended by", rule: "Rule broken" };
export const FILTERS = Object.keys({ ...TYPED, ...NUMBERS, ...CHOSEN });

export function searchView(page) {
  const headings = [
    sorter("reward", "Reward"), sorter("task_id", "Task"), sorter("step", "Step"),
    sorter("tokens", "Tokens"), sorter("turns", "Turns"), "Outcome", "Answer",
  ];
  const rows = page.rows.map((episode) => [
    el("div", { class: "episodes" }, chip(episode)),
    taskLink(episode.task_id),
    stepLink(episode.step),
    number(episode.tokens),
    number(episode.turns),
    [episode.outcome, episode.rule && el("span", { class: "bad" }, ` ${episode.rule}`)],
    el("div", { class: "excerpt" }, quiet(episode.excerpt)),
  ]);
  return [heading("Episodes"), form(page.choices), pager(page, "episode"), table(headings, rows)];
}

function form(choices) {
  const place = here();
  const field = (title, control) => el("label", {}, quiet(title), control);
  const input = (name, more) => el("input", { id: `filter-${name}`, name, value: place[name], ...more });
  const select = (name) => {
    const values = [...new Set(["", ...(choices[name] ?? []), place[name] ?? ""])];
    const options = values.map((value) => el("option", { value, selected: value === place[name] && "" }, value || "any"));
    return el("select", { id: `filter-${name}`, name, change: (event) => event.target.form.requestSubmit() }, options);
  };
  const submit = (event) => {
    event.preventDefault();
    location.hash = inList({ ...Object.fromEntries(new FormData(event.target)), from: undefined });
  };
  return el(
    "form",
    { class: "filters", submit },
    Object.entries(TYPED).map(([name, title]) => field(title, input(name, { type: "search", maxlength: 500 }))),
    Object.entries(CHOSEN).map(([name, title]) => field(title, select(name))),
    Object.entries(NUMBERS).map(([name, title]) => field(title, input(name, { type: "number", step: name.endsWith("reward") ? "any" : 1 }))),
    el("button", { id: "filter" }, "Search"),
  );
}

function sorter(column, title) {
  const { sort, order = "desc" } = here();
  const arrow = sort === column ? { asc: " ↑", desc: " ↓" }[order] : "";
  const next = sort === column && order === "desc" ? "asc" : "desc";
  return el("a", { id: `sort-${column}`, href: inList({ sort: column, order: next, from: undefined }) }, title + arrow);
}
