import React from 'react';

import type { Reclaims } from '../kernel/reclaims';
import type { Place } from '../kernel/steps';
import { ActionBox } from './ActionBox';
import { ResetSummary } from './ResetSummary';

interface Props {
  reclaims: Reclaims;
  kernelId: string;
  place: Place;
  owner?: string;
}

export function ReclaimBox({ reclaims, kernelId, place, owner }: Props) {
  const step = reclaims.of(kernelId, place);
  if (!step) {
    return null;
  }
  const canConfirm = step.stage === 'confirming' && step.reset.gpus.some(gpu => gpu.steps.length > 0);
  const confirm = canConfirm ? () => reclaims.confirm(kernelId, place, step.reset) : null;
  return (
    <ActionBox label="Reclaim" steps={reclaims} kernelId={kernelId} step={step} owner={owner} confirm={confirm}>
      {step.stage === 'confirming' && step.isRevised && (
        <p>The kernel has run code since the preview, so nothing was touched. Check it again.</p>
      )}
      {'reset' in step && <ResetSummary reset={step.reset} />}
    </ActionBox>
  );
}
