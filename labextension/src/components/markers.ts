import { formatDelta, joinFacts } from '../format';
import type { Marker } from '../kernel/tracking';

/** The change that the timeline shows, which is the driver's. If that is none, the change of what arrays use. */
export function deltaOf(marker: Marker): number {
  return marker.process_bytes || marker.live_bytes;
}

/** A pool, or a new CUDA context, can change either figure without the other. */
export function detailOf({ process_bytes: process, live_bytes: live, names }: Marker): string {
  const pool = live < 0 ? 'into the cache' : 'from the cache';
  const inUse = process === 0 ? pool : `${formatDelta(live)} in use`;
  return joinFacts(names.join(', '), process !== null && process !== live && inUse);
}

export function cellName(marker: Marker): string {
  return marker.executionCount === null ? 'Cell' : `Cell [${marker.executionCount}]`;
}

export function describe(marker: Marker): string {
  return joinFacts(cellName(marker), formatDelta(deltaOf(marker)), detailOf(marker));
}
