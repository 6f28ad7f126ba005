import React from 'react';

import type { Offloads } from '../kernel/offloads';
import { ActionBox } from './ActionBox';
import { Prose } from './Prose';

export function OffloadBox({ offloads, kernelId }: { offloads: Offloads; kernelId: string }) {
  const step = offloads.of(kernelId, 'notebook');
  if (!step) {
    return null;
  }
  const confirm = step.stage === 'confirming' ? () => void offloads.move(kernelId, step.name, 'offload') : null;
  return (
    <ActionBox label="Offload" steps={offloads} kernelId={kernelId} step={step} owner={undefined} confirm={confirm}>
      {step.stage === 'confirming' && (
        <p>
          The arrays of <code>{step.name}</code> move to host RAM. They still work, more slowly, and their addresses
          change.
        </p>
      )}
      {step.stage === 'done' &&
        step.lines.map((line, index) => (
          <p key={index}>
            <Prose text={line} />
          </p>
        ))}
    </ActionBox>
  );
}
