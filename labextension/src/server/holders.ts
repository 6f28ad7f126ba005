import { PathExt } from '@jupyterlab/coreutils';

import type { KernelStatus, ProcessStatus, Status } from './records';
import { totalSize } from './shares';

export interface PlacedProcess extends ProcessStatus {
  gpuLabel: string;
}

/** A kernel with its children, or a process that belongs to no kernel, on all the GPUs that it uses. */
export interface Holder {
  key: string;
  name: string;
  kernel: KernelStatus | undefined;
  processes: PlacedProcess[];
  size: number | null;
}

function nameOf(process: ProcessStatus, kernel: KernelStatus | undefined): string {
  if (!kernel) {
    return process.name ?? 'Unknown process';
  }
  return kernel.notebooks.map(path => PathExt.basename(path)).join(', ') || `Kernel ${kernel.id.slice(0, 8)}`;
}

/** The largest first. */
export function holdersOf(status: Status): Holder[] {
  const holders = new Map<string, Holder>();
  for (const gpu of status.gpus) {
    for (const process of gpu.processes ?? []) {
      const kernel = status.kernels.find(one => one.id === process.kernel_id);
      const key = kernel?.id ?? String(process.pid);
      const processes = [...(holders.get(key)?.processes ?? []), { ...process, gpuLabel: gpu.label }];
      holders.set(key, { key, name: nameOf(process, kernel), kernel, processes, size: totalSize(processes) });
    }
  }
  return [...holders.values()].sort((a, b) => (b.size ?? 0) - (a.size ?? 0));
}

/** What these processes keep in host RAM, or null if none is parked. */
export function parkedSize(processes: ProcessStatus[]): number | null {
  const sizes = processes.flatMap(process => process.parked_bytes ?? []);
  return sizes.length > 0 ? sizes.reduce((sum, size) => sum + size) : null;
}

export function isParked(status: Status | null, kernelId: string): boolean {
  const processes = status?.gpus.flatMap(gpu => gpu.processes ?? []) ?? [];
  return parkedSize(processes.filter(process => process.kernel_id === kernelId)) !== null;
}
