import type { ServerConnection } from '@jupyterlab/services';
import { Poll } from '@lumino/polling';
import { Signal } from '@lumino/signaling';

import type { Settings } from '../settings';
import { type Fault, fetchStatus } from './client';
import { History } from './history';
import { kernelsThatLeft } from './holders';
import type { Status } from './records';

const STATUS_BAR_INTERVAL_MS = 5000;
const LONGEST_RETRY_MS = 5000;
const STALE_AFTER_SECONDS = 3;

export type Viewer = 'panel' | 'statusBar';

/** Reads the status route as often as what is on screen needs it, and keeps the last good answer. */
export class Monitor {
  readonly changed = new Signal<this, void>(this);
  readonly configured = new Signal<this, void>(this);
  /** Gives the ID of a kernel none of whose processes is listed any more, as after a restart. */
  readonly kernelLeft = new Signal<this, string>(this);
  readonly history = new History();
  status: Status | null = null;
  fault: Fault | null = null;
  hasSeenGpu = false;
  /** When the GPUs were last read, by this browser's clock. */
  readAt = 0;
  /** When the last attempt ended, well or not. */
  askedAt = 0;

  private readonly viewers = new Set<Viewer>();
  private readonly poll = new Poll({
    name: 'gpumagic:status',
    auto: false,
    factory: () => this.read(),
    standby: () => document.hidden,
  });

  constructor(
    private readonly server: ServerConnection.ISettings,
    public settings: Settings,
  ) {
    document.addEventListener('visibilitychange', () => this.refresh());
  }

  get isStale(): boolean {
    return this.status !== null && (this.fault !== null || this.status.age_seconds > STALE_AFTER_SECONDS);
  }

  configure(settings: Settings): void {
    this.settings = settings;
    this.configured.emit();
    this.reschedule();
    this.changed.emit();
  }

  setShowing(viewer: Viewer, showing: boolean): void {
    if (showing) {
      this.viewers.add(viewer);
    } else {
      this.viewers.delete(viewer);
    }
    this.reschedule();
  }

  refresh(): void {
    if (this.viewers.size > 0) {
      void this.poll.refresh();
    }
  }

  private reschedule(): void {
    const interval = Math.max(this.settings.refreshInterval, this.viewers.has('panel') ? 0 : STATUS_BAR_INTERVAL_MS);
    this.poll.frequency = { interval, backoff: true, max: Math.max(interval, LONGEST_RETRY_MS) };
    void (this.viewers.size > 0 ? this.poll.refresh() : this.poll.stop());
  }

  private async read(): Promise<void> {
    const answer = await fetchStatus(this.server);
    const now = (this.askedAt = Date.now());
    if (typeof answer === 'string') {
      this.fault = answer;
      this.changed.emit();
      // A rejection makes the poll back off.
      throw new Error(answer);
    }
    for (const kernelId of this.status ? kernelsThatLeft(this.status, answer) : []) {
      this.kernelLeft.emit(kernelId);
    }
    this.status = answer;
    this.hasSeenGpu ||= answer.gpus.length > 0;
    this.fault = null;
    this.readAt = now - 1000 * answer.age_seconds;
    if (!this.isStale) {
      const longestStep = 2 * Math.max(this.settings.refreshInterval, STATUS_BAR_INTERVAL_MS);
      this.history.record(answer.gpus, now, longestStep, now - 60_000 * this.settings.historyMinutes);
    }
    this.changed.emit();
  }
}
