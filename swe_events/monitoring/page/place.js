// What is open lives in the address, so it can be bookmarked and sent to someone.

// The token does not, so that a link can be shared without it.
const token = new URLSearchParams(location.search).get("token");
if (token) {
  localStorage.token = token;
  history.replaceState(null, "", location.pathname + location.hash);
}

export const here = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export function link(place) {
  return `#${new URLSearchParams(Object.entries(place).filter(([, value]) => value !== undefined && value !== ""))}`;
}

// The address of the open list with these changes, and with no episode open.
export function inList(changes) {
  return link({ ...here(), episode: undefined, segment: undefined, start: undefined, ...changes });
}

export async function ask(route, question) {
  const headers = localStorage.token ? { authorization: `Bearer ${localStorage.token}` } : {};
  const reply = await fetch(`api/${route}?${link(question).slice(1)}`, { headers, signal: AbortSignal.timeout(90_000) });
  if (!reply.ok) throw Object.assign(new Error(await reply.text()), { status: reply.status });
  return reply.json();
}
