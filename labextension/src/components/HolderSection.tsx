import React, { useState } from 'react';

import type { Models } from '../models';
import { type Holder, holdersOf } from '../server/holders';
import { HolderRow } from './HolderRow';

/** Keeps the holders that are known in their earlier order, and puts new ones last. */
function inOrderOf(keys: string[], holders: Holder[]): Holder[] {
  const place = ({ key }: Holder) => (keys.includes(key) ? keys.indexOf(key) : keys.length);
  return holders.toSorted((a, b) => place(a) - place(b));
}

export function HolderSection(models: Models) {
  const { monitor, reclaims, parkings } = models;
  const { status, isStale } = monitor;
  const [order, setOrder] = useState<string[]>([]);
  const [hasPointer, setHasPointer] = useState(false);
  if (!status?.gpus.length) {
    return <p className="gm-Hint">Notebooks and processes are listed here once a GPU can be read.</p>;
  }
  const bySize = holdersOf(status);
  const hasBox = bySize.some(({ key }) => reclaims.of(key, 'holders') ?? parkings.of(key, 'holders'));
  // A row must not slide away while it is being read or aimed at.
  const holders = hasBox || hasPointer ? inOrderOf(order, bySize) : bySize;
  const keys = holders.map(holder => holder.key);
  if (keys.join() !== order.join()) {
    setOrder(keys);
  }
  const unlisted = status.gpus.filter(gpu => gpu.processes === null).map(gpu => gpu.label);
  return (
    <div
      className={isStale ? 'gm-mod-stale' : undefined}
      onPointerEnter={() => setHasPointer(true)}
      onPointerLeave={() => setHasPointer(false)}
    >
      <ul className="gm-List" aria-label="Holders of GPU memory">
        {holders.map(holder => (
          <HolderRow key={holder.key} {...models} holder={holder} namesGpus={status.gpus.length > 1} />
        ))}
      </ul>
      {unlisted.length > 0 && (
        <p className="gm-Hint">The driver does not list the processes on {unlisted.join(', ')}.</p>
      )}
      {unlisted.length + holders.length === 0 && <p className="gm-Hint">No process holds GPU memory.</p>}
    </div>
  );
}
