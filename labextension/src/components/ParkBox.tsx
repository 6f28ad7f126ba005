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
      <p>Its GPU memory moves to host RAM until you run a cell.</p>
      <p>
        If another process fills the GPU during the move back, the kernel must be restarted. You can first save the
        arrays&apos; values, from a safety copy.
      </p>
    </ActionBox>
  );
}
