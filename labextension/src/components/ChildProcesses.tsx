import React from 'react';

import { formatSize, joinFacts } from '../format';
import type { PlacedProcess } from '../server/holders';
import { totalSize } from '../server/shares';
import { Prose } from './Prose';

export function ChildProcesses({ processes }: { processes: PlacedProcess[] }) {
  const namesGpus = new Set(processes.map(process => process.gpuLabel)).size > 1;
  return (
    <section className="gm-Ledger" aria-label="Child processes">
      <div className="gm-Line">
        <strong className="gm-Name">Child processes</strong>
        <strong className="gm-Size">{formatSize(totalSize(processes))}</strong>
      </div>
      <ul className="gm-List">
        {processes.map(({ pid, name, command, size_bytes: size, gpuLabel }) => (
          <li key={`${gpuLabel} ${pid}`} className="gm-Row">
            <div className="gm-Line">
              <span className="gm-Name gm-mod-whole" title={command ?? undefined}>
                {joinFacts(name, `PID\u00a0${pid}`, namesGpus && gpuLabel)}
              </span>
              <span className="gm-Size">{formatSize(size)}</span>
            </div>
          </li>
        ))}
      </ul>
      <p className="gm-Detail">
        <Prose text="Reclaiming and parking leave these running. `%gpumem` says what started each, and how to end it." />
      </p>
    </section>
  );
}
