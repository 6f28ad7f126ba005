import React, { useEffect, useRef } from 'react';

import type { Models } from '../models';
import { isUsedBy } from '../server/holders';
import { GpuCard } from './GpuCard';
import { Notice } from './Notice';
import { ServerNotice } from './ServerNotice';
import { GpuErrorNotices } from './GpuErrorNotices';

export function GpuSection(models: Models) {
  const { status, isStale } = models.monitor;
  const kernelId = models.notebooks.activeKernelId;
  const isRemote = status?.kernels.find(kernel => kernel.id === kernelId)?.is_local === false;
  // The notebook's own come first, or among many they would be out of sight.
  const gpus = status?.gpus.toSorted((a, b) => Number(isUsedBy(b, kernelId)) - Number(isUsedBy(a, kernelId))) ?? [];
  const ownGpu = gpus.find(gpu => isUsedBy(gpu, kernelId))?.gpu.uuid;
  const cards = useRef<HTMLDivElement>(null);
  useEffect(() => {
    if (ownGpu) {
      cards.current?.parentElement?.scrollTo({ top: 0 });
    }
  }, [ownGpu]);
  return (
    <>
      <ServerNotice monitor={models.monitor} />
      {status && !isStale && <GpuErrorNotices gpus={status.gpus} />}
      {status && isRemote && (
        <Notice
          tone="info"
          title="This notebook runs on another machine"
          text={`Shown here are the GPUs of ${status.hostname}, where Jupyter runs. Track the notebook to see its own.`}
        />
      )}
      <div ref={cards} className={isStale ? 'gm-mod-stale' : undefined}>
        {gpus.map(gpu => (
          <GpuCard
            key={gpu.gpu.uuid}
            {...models}
            status={gpu}
            kernelId={isRemote ? null : kernelId}
            isOneOfMany={gpus.length > 1}
          />
        ))}
      </div>
    </>
  );
}
