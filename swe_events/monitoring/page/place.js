// What is open lives in the address, so it can be bookmarked and sent to someone.

export const here = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export function link(place) {
  return `#${new URLSearchParams(Object.entries(place).filter(([, value]) => value !== undefined))}`;
}

export async function ask(route, question) {
  const reply = await fetch(`api/${route}?${link(question).slice(1)}`, { signal: AbortSignal.timeout(90_000) });
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}
