import { filesize } from 'filesize';

// Python rounds a half to the even digit, and the kernel's sentences stand beside these figures.
const ROUNDING = { roundingMode: 'halfEven', useGrouping: false } as const;
const LARGE = new Intl.NumberFormat('en', { ...ROUNDING, minimumFractionDigits: 2, maximumFractionDigits: 2 });
const SMALL = new Intl.NumberFormat('en', { ...ROUNDING, maximumSignificantDigits: 4 });

/** In the style of the magics: 1.50 GiB, 302.5 MiB. */
export function formatSize(bytes: number | null): string {
  if (bytes === null) {
    return 'unknown';
  }
  const { value, symbol, exponent } = filesize(bytes, { standard: 'iec', round: 10, output: 'object' });
  return `${(exponent >= 3 ? LARGE : SMALL).format(Number(value))} ${symbol}`;
}

/** So that no line ends between a size's number and its unit. */
export function keepUnits(text: string): string {
  return text.replace(/(\d) (?=(([KMGTPE]i)?B|Bytes?)\b)/g, '$1\u00a0');
}

export function formatDelta(bytes: number): string {
  return `${bytes < 0 ? '−' : '+'}${formatSize(Math.abs(bytes))}`;
}

export function formatDuration(seconds: number): string {
  if (seconds < 60) {
    return `${Math.floor(seconds)} s`;
  }
  if (seconds < 2 * 3600) {
    return `${Math.floor(seconds / 60)} min`;
  }
  return seconds < 48 * 3600 ? `${Math.floor(seconds / 3600)} h` : `${Math.floor(seconds / 86400)} days`;
}

export function formatList(items: string[]): string {
  return new Intl.ListFormat('en-GB').format(items);
}

export function joinFacts(...facts: (string | false | null | undefined)[]): string {
  return facts.filter(Boolean).join(' · ');
}

/** The kernel and the server give reasons as clauses. */
export function asSentence(clause: string): string {
  return clause.charAt(0).toUpperCase() + clause.slice(1) + (/[.?!]$/.test(clause) ? '' : '.');
}
