import React from 'react';

import { formatSize, joinFacts } from '../format';
import type { Models } from '../models';
import { isParked, isUsedBy } from '../server/holders';
import type { Monitor } from '../server/monitor';
import { percentFull } from '../server/shares';

interface Summary {
  text: string;
  isWarning: boolean;
}

/** The fullest GPU that the active notebook uses, or else the fullest of all. Null where there has never been one. */
function summaryOf(monitor: Monitor, kernelId: string | null): Summary | null {
  const all = monitor.status?.gpus ?? [];
  const gpus = all.flatMap(status => {
    const { label, memory } = status;
    return memory ? [{ label, memory, isUsedHere: isUsedBy(status, kernelId), percent: percentFull(memory) }] : [];
  });
  const [gpu] = gpus.sort((a, b) => Number(b.isUsedHere) - Number(a.isUsedHere) || b.percent - a.percent);
  if (!gpu) {
    const isFault = all.length === 0 || all.some(status => status.error);
    return monitor.hasSeenGpu ? { text: 'GPU: no figures', isWarning: isFault } : null;
  }
  const isNearlyFull = !monitor.isStale && gpu.percent >= monitor.settings.warningPercent;
  const remark = monitor.isStale ? ' (stale)' : isNearlyFull ? ' (nearly full)' : '';
  const sizes = `${formatSize(gpu.memory.used_bytes)} / ${formatSize(gpu.memory.total_bytes)}`;
  return { text: `${gpu.label}: ${sizes}${remark}`, isWarning: isNearlyFull };
}

export function StatusItem({ monitor, notebooks, onClick }: Models & { onClick: () => void }) {
  const kernelId = notebooks.activeKernelId;
  const summary = summaryOf(monitor, kernelId);
  if (!summary) {
    return null;
  }
  const parked = kernelId !== null && isParked(monitor.status, kernelId);
  return (
    <button
      className={`gm-StatusItem ${summary.isWarning ? 'gm-mod-warning' : ''}`}
      title={parked ? "This notebook's GPU data is in host RAM, and the next cell brings it back" : 'Show GPU memory'}
      onClick={onClick}
    >
      {joinFacts(summary.text, parked && 'parked')}
    </button>
  );
}
