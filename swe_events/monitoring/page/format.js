export function number(value) {
  if (value === null || value === undefined) return "–";
  const size = Math.abs(value);
  if (size && size < 1e-3) return value.toExponential(1).replace(".0", "");
  return size >= 1000 ? Math.round(value).toLocaleString("en") : String(Number(value.toPrecision(3)));
}

export const percent = (share) => `${number(100 * share)}%`;
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function seconds(time) {
  if (time === null) return "–";
  const [factor, unit] = !time || time >= 1 ? [1, "s"] : time >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"];
  return `${number(time * factor)} ${unit}`;
}

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, size)) / 3));
  return `${number(size / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}
