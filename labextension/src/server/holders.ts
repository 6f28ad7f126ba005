import { PathExt } from '@jupyterlab/coreutils';

import type { GpuStatus, IdleStatus, KernelStatus, ProcessStatus, Status } from './records';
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

/** A notebook's file name, or its whole path where another running notebook has the same file name. */
export function shortPath(path: string, status: Status | null): string {
  const name = PathExt.basename(path);
  const paths = status?.kernels.flatMap(kernel => kernel.notebooks) ?? [];
  return paths.some(other => other !== path && PathExt.basename(other) === name) ? path : name;
}

function nameOf(process: ProcessStatus, kernel: KernelStatus | undefined, status: Status): string {
  if (!kernel) {
    return process.name ?? 'Unknown process';
  }
  return kernel.notebooks.map(path => shortPath(path, status)).join(', ') || `Kernel ${kernel.id.slice(0, 8)}`;
}

function processesOf(status: Status | null): ProcessStatus[] {
  return status?.gpus.flatMap(gpu => gpu.processes ?? []) ?? [];
}

/** The largest first. */
export function holdersOf(status: Status): Holder[] {
  const holders = new Map<string, Holder>();
  for (const gpu of status.gpus) {
    for (const process of gpu.processes ?? []) {
      const kernel = status.kernels.find(one => one.id === process.kernel_id);
      const key = kernel?.id ?? String(process.pid);
      const processes = [...(holders.get(key)?.processes ?? []), { ...process, gpuLabel: gpu.label }];
      holders.set(key, { key, name: nameOf(process, kernel, status), kernel, processes, size: totalSize(processes) });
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
  return parkedSize(processesOf(status).filter(process => process.kernel_id === kernelId)) !== null;
}

export function idleStatusOf(status: Status | null, kernelId: string): IdleStatus | null {
  return processesOf(status).find(process => process.kernel_id === kernelId && process.idle)?.idle ?? null;
}

/** The kernel's descendants that hold GPU memory, the largest first. */
export function childrenOf(status: Status | null, kernelId: string, kernelPid: number): PlacedProcess[] {
  const holder = status && holdersOf(status).find(({ key }) => key === kernelId);
  const children = holder?.processes.filter(({ pid }) => pid !== kernelPid) ?? [];
  return children.sort((a, b) => (b.size_bytes ?? 0) - (a.size_bytes ?? 0));
}

export function isUsedBy({ processes }: GpuStatus, kernelId: string | null): boolean {
  return kernelId !== null && processes?.some(process => process.kernel_id === kernelId) === true;
}

export function kernelsThatLeft(before: Status, now: Status): string[] {
  const pids = new Set(processesOf(now).map(process => process.pid));
  const earlier = processesOf(before);
  const stayed = new Set(earlier.filter(process => pids.has(process.pid)).map(process => process.kernel_id));
  return [...new Set(earlier.flatMap(process => process.kernel_id ?? []))].filter(id => !stayed.has(id));
}
