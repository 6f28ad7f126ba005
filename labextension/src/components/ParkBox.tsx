import React from 'react';

import type { Parkings } from '../kernel/parkings';
import type { Place } from '../kernel/steps';
import { ActionBox } from './ActionBox';

interface Props {
  parkings: Parkings;
  kernelId: string;
  place: Place;
  owner?: string;
}

export function ParkBox({ parkings, kernelId, place, owner }: Props) {
  const step = parkings.of(kernelId, place);
  if (!step) {
    return null;
  }
  const confirm = step.stage === 'confirming' ? () => void parkings.move(kernelId, place, 'park') : null;
  return (
    <ActionBox label="Park" steps={parkings} kernelId={kernelId} step={step} owner={owner} confirm={confirm}>
      <p>All of this kernel's GPU memory moves to host RAM, and comes back when you next run a cell.</p>
      <p>
        Resuming checks for room first. But if another process takes that room during the restore, the GPU data is lost,
        so save what you cannot make again.
      </p>
    </ActionBox>
  );
}
