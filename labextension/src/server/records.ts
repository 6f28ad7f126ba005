/** The body of the status route, as gpumagic/_records/status.py defines it. Null means unknown. */

export interface Status {
  schema_version: number;
  hostname: string;
  age_seconds: number;
  driver_version: string | null;
  no_gpu_reason: string;
  gpus: GpuStatus[];
  kernels: KernelStatus[];
}

export interface GpuStatus {
  gpu: { uuid: string; name: string; simulated: boolean };
  label: string;
  memory: DeviceMemory | null;
  vitals: Vitals;
  processes: ProcessStatus[] | null;
  error: string;
}

export interface DeviceMemory {
  total_bytes: number;
  used_bytes: number;
  free_bytes: number;
}

export interface Vitals {
  utilization_percent: number | null;
  temperature_celsius: number | null;
  power_watts: number | null;
  power_limit_watts: number | null;
}

export interface ProcessStatus {
  pid: number;
  size_bytes: number | null;
  name: string | null;
  user: string | null;
  command: string | null;
  kernel_id: string | null;
  stopped: boolean;
  orphaned: boolean;
  end_command: string | null;
  parked_bytes: number | null;
  idle: IdleStatus | null;
}

export interface IdleStatus {
  parks_in_seconds: number | null;
  above_percent: number;
  has_freed: boolean;
  refusal: string;
  busy_with: string;
  park_seconds: number;
  last_park_seconds: number;
}

export interface KernelStatus {
  id: string;
  notebooks: string[];
  execution_state: string;
  idle_seconds: number | null;
  is_local: boolean;
}
