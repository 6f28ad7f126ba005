import React from 'react';

import { formatDelta, keepUnits } from '../format';
import type { Marker } from '../kernel/tracking';
import { cellName, deltaOf, detailOf } from './markers';

const SHOWN = 5;

/** Outlasts the timeline's markers, and also serves a remote kernel, whose GPUs have no timeline. */
export function RecentCells({ markers, onReveal }: { markers: Marker[]; onReveal: (cellId: string | null) => void }) {
  if (markers.length === 0) {
    return null;
  }
  return (
    <section className="gm-Ledger" aria-label="Latest changes">
      <strong>Latest changes</strong>
      {markers
        .slice(-SHOWN)
        .toReversed()
        .map(marker => (
          <button key={marker.serial} className="gm-Line gm-Link" onClick={() => onReveal(marker.cellId)}>
            <span className="gm-Name gm-mod-whole">
              {cellName(marker)} <span className="gm-Detail">{keepUnits(detailOf(marker))}</span>
            </span>
            <span className="gm-Size">{formatDelta(deltaOf(marker))}</span>
          </button>
        ))}
    </section>
  );
}
