import React from 'react';

import { asSentence, formatList } from '../format';
import type { GpuStatus } from '../server/records';
import { Notice } from './Notice';

/** One notice for each fault that the driver reports, since a fault often strikes all GPUs at once. */
export function GpuErrorNotices({ gpus }: { gpus: GpuStatus[] }) {
  const errors = new Set(gpus.map(gpu => gpu.error).filter(Boolean));
  return (
    <>
      {[...errors].map(error => {
        const labels = gpus.filter(gpu => gpu.error === error).map(gpu => gpu.label);
        return <Notice key={error} title={`Figures of ${formatList(labels)} are missing`} text={asSentence(error)} />;
      })}
    </>
  );
}
