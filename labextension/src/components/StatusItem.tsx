import React from 'react';

import { formatSize } from '../format';
import type { Models } from '../models';
import { isUsedBy } from '../server/holders';
import { percentFull } from '../server/shares';

/** The fullest GPU that the active notebook uses, or else the fullest of all. */
export function StatusItem({ monitor, notebooks, onClick }: Models & { onClick: () => void }) {
  const kernelId = notebooks.activeKernelId;
  const gpus = (monitor.status?.gpus ?? []).flatMap(status => {
    const { label, memory } = status;
    return memory ? [{ label, memory, isUsedHere: isUsedBy(status, kernelId), percent: percentFull(memory) }] : [];
  });
  const [gpu] = gpus.sort((a, b) => Number(b.isUsedHere) - Number(a.isUsedHere) || b.percent - a.percent);
  if (!gpu) {
    return null;
  }
  const isNearlyFull = !monitor.isStale && gpu.percent >= monitor.settings.warningPercent;
  const remark = monitor.isStale ? ' (stale)' : isNearlyFull ? ' (nearly full)' : '';
  return (
    <button
      className={`gm-StatusItem ${isNearlyFull ? 'gm-mod-warning' : ''}`}
      title="Show GPU memory"
      onClick={onClick}
    >
      {gpu.label}: {formatSize(gpu.memory.used_bytes)} / {formatSize(gpu.memory.total_bytes)}
      {remark}
    </button>
  );
}
