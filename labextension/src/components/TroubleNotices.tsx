import React from 'react';

import { asSentence, formatList } from '../format';
import type { GpuStatus } from '../server/records';
import { Notice } from './Notice';

/** One notice for each fault that the driver reports, since a fault often strikes all GPUs at once. */
export function TroubleNotices({ gpus }: { gpus: GpuStatus[] }) {
  const troubles = new Set(gpus.map(gpu => gpu.trouble).filter(Boolean));
  return (
    <>
      {[...troubles].map(trouble => {
        const labels = gpus.filter(gpu => gpu.trouble === trouble).map(gpu => gpu.label);
        return <Notice key={trouble} title={`Figures of ${formatList(labels)} are missing`} text={asSentence(trouble)} />;
      })}
    </>
  );
}
