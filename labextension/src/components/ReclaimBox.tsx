import React from 'react';

import { asSentence } from '../format';
import type { Place } from '../kernel/connection';
import type { Reclaim, Reclaims } from '../kernel/reclaims';
import { ActionBox } from './ActionBox';
import { Prose } from './Prose';
import { ResetSummary } from './ResetSummary';

function Progress({ reclaim }: { reclaim: Reclaim }) {
  switch (reclaim.stage) {
    case 'previewing':
    case 'reclaiming':
      if (reclaim.isQueued) {
        return <p>The kernel is busy. This continues when its cells have run.</p>;
      }
      return <p>{reclaim.stage === 'previewing' ? 'Looking for what can go…' : 'Reclaiming…'}</p>;
    case 'failed':
      return (
        <p>
          <Prose text={asSentence(reclaim.error)} />
        </p>
      );
    default:
      return (
        <>
          {reclaim.stage === 'confirming' && reclaim.isRevised && (
            <p>The kernel has run code since the preview, so nothing was touched. Check it again.</p>
          )}
          <ResetSummary reset={reclaim.reset} />
        </>
      );
  }
}

interface Props {
  reclaims: Reclaims;
  kernelId: string;
  place: Place;
  owner?: string;
}

export function ReclaimBox({ reclaims, kernelId, place, owner }: Props) {
  const reclaim = reclaims.of(kernelId, place);
  if (!reclaim) {
    return null;
  }
  const canConfirm = reclaim.stage === 'confirming' && reclaim.reset.gpus.some(gpu => gpu.steps.length > 0);
  const dismiss = {
    label: canConfirm || reclaim.stage === 'previewing' ? 'Cancel' : 'Close',
    run: () => reclaims.dismiss(kernelId),
  };
  return (
    <ActionBox
      label="Reclaim"
      state={reclaim}
      owner={owner}
      dismiss={reclaim.stage === 'reclaiming' ? null : dismiss}
      confirm={canConfirm ? () => reclaims.confirm(kernelId) : null}
    >
      <Progress reclaim={reclaim} />
    </ActionBox>
  );
}
