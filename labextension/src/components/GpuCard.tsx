import { caretDownIcon, caretRightIcon } from '@jupyterlab/ui-components';
import React, { useState } from 'react';

import { joinFacts } from '../format';
import type { Models } from '../models';
import { isUsedBy } from '../server/holders';
import type { GpuStatus, Vitals } from '../server/records';
import { percentFull, sharesOf, type Usage, usageOf } from '../server/shares';
import { Legend, type Segment, StackedBar } from './StackedBar';
import { Timeline } from './Timeline';

const Caret = React.memo(function Caret({ isOpen }: { isOpen: boolean }) {
  const icon = isOpen ? caretDownIcon : caretRightIcon;
  return <icon.react tag="span" className="gm-Icon" />;
});

function segmentsOf(usage: Usage, free: number | undefined, kernelId: string | null): Segment[] {
  const { mine, notebooks, others } = sharesOf(usage, kernelId);
  const used = usage.kernels
    ? [
        ...(kernelId ? [{ kind: 'mine', label: 'This notebook', bytes: mine }] : []),
        { kind: 'notebooks', label: kernelId ? 'Other notebooks' : 'Notebooks', bytes: notebooks },
        { kind: 'others', label: 'Other processes', bytes: others },
      ]
    : [{ kind: 'others', label: 'Used, holders unknown', bytes: usage.used }];
  return free === undefined ? used : [...used, { kind: 'free', label: 'Free', bytes: free }];
}

function VitalsLine({ vitals }: { vitals: Vitals }) {
  const { utilization_percent: load, temperature_celsius: heat, power_watts: power, power_limit_watts: limit } = vitals;
  const facts = joinFacts(
    load === null ? 'Utilisation unknown' : `${load}% utilised`,
    heat !== null && `${heat} °C`,
    power !== null && `${Math.round(power)}${limit === null ? '' : ` of ${Math.round(limit)}`} W`,
  );
  return <div className="gm-Detail">{facts}</div>;
}

interface Props extends Models {
  status: GpuStatus;
  isOneOfMany: boolean;
  /** The active notebook's, if it runs on this machine. */
  kernelId: string | null;
}

export function GpuCard({ status, isOneOfMany, kernelId, monitor, notebooks, actions }: Props) {
  const { gpu, label, memory } = status;
  const [chosen, choose] = useState<boolean | null>(null);
  const isOpen = chosen ?? (!isOneOfMany || isUsedBy(status, kernelId));
  const usage = usageOf(status);
  const segments = usage ? segmentsOf(usage, memory?.free_bytes, kernelId) : [];
  const percent = memory && percentFull(memory);
  const isNearlyFull = percent !== null && percent >= monitor.settings.warningPercent;

  return (
    <section className={`gm-Card ${isOpen ? 'gm-mod-open' : 'gm-mod-closed'}`} aria-label={label}>
      <button className="gm-Line gm-Card-title" aria-expanded={isOpen} onClick={() => choose(!isOpen)}>
        <Caret isOpen={isOpen} />
        <span className="gm-Name" title={`${label} ${gpu.name}`}>
          <strong>{label}</strong> {isOpen && <span className="gm-Detail">{gpu.name}</span>}
        </span>
        {!isOpen && memory && <StackedBar segments={segments} />}
        {percent === null && status.error && <span className="gm-Flag">no figures</span>}
        {percent !== null && (
          <span className="gm-Size">
            <span className={isNearlyFull ? 'gm-Flag' : undefined} title={isNearlyFull ? 'Nearly full' : undefined}>
              {Math.floor(percent)}%
            </span>
          </span>
        )}
      </button>
      {isOpen && (
        <>
          {memory && <StackedBar segments={segments} />}
          {!memory && !status.error && (
            <div className="gm-Detail">The driver does not report this GPU&apos;s memory size.</div>
          )}
          <Legend segments={segments} />
          {usage && (
            <Timeline
              spans={monitor.history.of(gpu.uuid)}
              markers={notebooks.active?.markers.filter(marker => marker.uuid === gpu.uuid) ?? []}
              kernelId={kernelId}
              capacity={memory?.total_bytes ?? Infinity}
              longestMinutes={monitor.settings.historyMinutes}
              now={monitor.askedAt}
              onReveal={cellId => actions.revealCell(cellId)}
            />
          )}
          <VitalsLine vitals={status.vitals} />
        </>
      )}
    </section>
  );
}
