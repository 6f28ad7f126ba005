/** What gpumagic/_ipython/panel.py sends. */

export const PROTOCOL = 4;
export const CHANNEL = 'gpumagic-panel';

export type Part = 'variable' | 'hidden' | 'unnamed' | 'cache' | 'outside';

export interface Row {
  part: Part;
  kind: string;
  name: string;
  size_bytes: number | null;
  detail: string;
  advice: string;
  estimated: boolean;
  also_held_by: string[];
}

export interface Ledger {
  uuid: string;
  label: string;
  process_bytes: number | null;
  live_bytes: number;
  rows: Row[];
  /** What is in host RAM. */
  offloaded: Row[];
  notes: string[];
}

export interface Snapshot {
  /** The kernel's own. The server may know only that of a launcher. */
  pid: number;
  ledgers: Ledger[];
  no_gpu_reason: string;
}

/** By how much a cell changed one GPU. */
export interface Change {
  uuid: string;
  process_bytes: number | null;
  live_bytes: number;
  names: string[];
}

export interface CellReport extends Snapshot {
  cell_id: string | null;
  execution_count: number | null;
  changes: Change[];
}

/** Tracking has ended, for whatever reason. */
export interface Stopped {
  stopped: true;
}

export interface Losses {
  outputs: string[];
  traceback: boolean;
  moment: string;
}

export interface GpuReset {
  label: string;
  freed_bytes: number;
  steps: { name: string; freed_bytes: number; detail: string }[];
  skipped: { name: string; reason: string }[];
  /** The cache that is not given back. */
  kept_cache: Row[];
}

export interface Reset {
  dry_run: boolean;
  gpus: GpuReset[];
  losses: Losses;
  no_gpu_reason: string;
}

export interface ParkReport {
  no_gpu_reason: string;
}

/** What was done, such as what was offloaded and what was skipped. */
export interface Sentences {
  lines: string[];
}

export interface Answers {
  track: Snapshot;
  read: Snapshot | null;
  untrack: null;
  preview: Reset;
  reclaim: Reset;
  park: ParkReport;
  resume: ParkReport;
  park_when_idle: Sentences;
  offload: Sentences;
  bring_back: Sentences;
}
