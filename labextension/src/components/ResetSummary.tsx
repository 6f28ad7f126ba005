import React from 'react';

import { asSentence, formatList, formatSize, keepUnits } from '../format';
import type { Reset } from '../kernel/records';
import { LedgerRow } from './LedgerView';
import { Prose } from './Prose';

function headline({ dry_run, gpus }: Reset): string {
  const freed = gpus.reduce((sum, gpu) => sum + gpu.freed_bytes, 0);
  if (freed <= 0) {
    return dry_run ? 'Nothing to reclaim' : 'Nothing was freed';
  }
  return `${dry_run ? 'Would free about' : 'Freed'} ${formatSize(freed)}`;
}

function consequences({ dry_run, gpus, losses }: Reset): string {
  if (dry_run && gpus.every(gpu => gpu.steps.length === 0)) {
    return 'Reclaim frees only what no variable needs.';
  }
  const lost = [...losses.outputs.map(name => `\`${name}\``), ...(losses.traceback ? ['the last traceback'] : [])];
  if (lost.length === 0) {
    return dry_run ? 'No variable, output or traceback is dropped.' : 'Your variables are untouched.';
  }
  const debug = losses.traceback ? ', which `%debug` then cannot open' : '';
  const list = formatList(lost);
  return dry_run
    ? `This drops ${list}${debug}. Your variables stay.`
    : `Dropped ${list}. Your variables are untouched.`;
}

/** What a reclaim would do, or did. */
export function ResetSummary({ reset }: { reset: Reset }) {
  const keptCache = reset.gpus.flatMap(gpu => gpu.kept_cache);
  return (
    <>
      <strong>{keepUnits(headline(reset))}</strong>
      {reset.gpus.map(({ label, steps, skipped }) => (
        <div key={label}>
          {reset.gpus.length > 1 && <div className="gm-Detail">{label}</div>}
          {steps.map((step, index) => (
            <div key={index} className="gm-Line" title={step.detail}>
              <span className="gm-Name">{step.name}</span>
              <span className="gm-Size">{formatSize(step.freed_bytes)}</span>
            </div>
          ))}
          {skipped.map(({ name, reason }) => (
            <p key={name} className="gm-Detail">
              <Prose text={`Skipped ${name}: ${reason}.`} />
            </p>
          ))}
        </div>
      ))}
      <p>
        <Prose text={reset.no_gpu_reason ? asSentence(reset.no_gpu_reason) : consequences(reset)} />
      </p>
      {keptCache.length > 0 && (
        <>
          <strong>Reclaim cannot free</strong>
          <ul className="gm-List">
            {keptCache.map((row, index) => (
              <LedgerRow key={index} row={row} />
            ))}
          </ul>
        </>
      )}
    </>
  );
}
