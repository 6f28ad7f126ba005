import React from 'react';

import { asSentence } from '../format';
import type { Place } from '../kernel/connection';
import type { Parking, Parkings } from '../kernel/parkings';
import { ActionBox } from './ActionBox';
import { Prose } from './Prose';

function Progress({ parking }: { parking: Parking }) {
  switch (parking.stage) {
    case 'confirming':
      return (
        <>
          <p>All of this kernel's GPU memory moves to host RAM, and comes back when you next run a cell.</p>
          <p>
            Resuming checks for room first. But if another process takes that room during the restore, the GPU data is
            lost, so save what you cannot make again.
          </p>
        </>
      );
    case 'failed':
      return (
        <p>
          <Prose text={asSentence(parking.error)} />
        </p>
      );
    default:
      if (parking.isQueued) {
        return <p>The kernel is busy. This continues when its cells have run.</p>;
      }
      return <p>{parking.stage === 'park' ? 'Parking…' : 'Resuming…'}</p>;
  }
}

interface Props {
  parkings: Parkings;
  kernelId: string;
  place: Place;
  owner?: string;
}

export function ParkBox({ parkings, kernelId, place, owner }: Props) {
  const parking = parkings.of(kernelId, place);
  if (!parking) {
    return null;
  }
  const canConfirm = parking.stage === 'confirming';
  const dismiss = { label: canConfirm ? 'Cancel' : 'Close', run: () => parkings.dismiss(kernelId) };
  return (
    <ActionBox
      label="Park"
      state={parking}
      owner={owner}
      dismiss={'isQueued' in parking ? null : dismiss}
      confirm={canConfirm ? () => void parkings.move(kernelId, place, 'park') : null}
    >
      <Progress parking={parking} />
    </ActionBox>
  );
}
