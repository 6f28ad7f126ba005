import type { ISessionContext } from '@jupyterlab/apputils';
import { type Kernel, KernelMessage } from '@jupyterlab/services';
import { Signal } from '@lumino/signaling';

import { KernelEvents } from './events';
import { type CellReport, type Change, CHANNEL, type Snapshot, type Stopped } from './records';
import { ask, messageOf, readTracking } from './request';

const MOST_MARKERS = 200;

/** A cell that changed one GPU's memory. */
export interface Marker extends Change {
  serial: number;
  time: number;
  cellId: string | null;
  executionCount: number | null;
}

/**
 * Follows one notebook's ledger. Only the kernel knows whether tracking is on: it is asked at each connection, and tells
 * every page of a change. A new process knows nothing, so a page that had tracking on turns it on there.
 * The tab notes which process it was tracking, so that this also holds if it is reloaded during the restart.
 */
export class Tracking {
  readonly changed = new Signal<this, void>(this);
  readonly events: KernelEvents;
  isOn = false;
  isQueued = false;
  snapshot: Snapshot | null = null;
  error: string | null = null;
  markers: Marker[] = [];

  /** What to ask the kernel as soon as it can be reached. */
  private due: 'check' | 'track' | null = 'check';
  private pendingStops = 0;
  private latestRequest = 0;
  private serial = 0;

  constructor(readonly session: ISessionContext) {
    this.events = new KernelEvents(session);
    this.events.changed.connect(() => this.changed.emit());
    this.events.processChanged.connect(this.onNewProcess, this);
    session.kernelChanged.connect(this.onConnection, this);
    session.connectionStatusChanged.connect(this.onConnection, this);
    session.statusChanged.connect(this.askWhatIsDue, this);
    session.iopubMessage.connect(this.onMessage, this);
    this.askWhatIsDue();
  }

  get kernel(): Kernel.IKernelConnection | null {
    const kernel = this.session.session?.kernel;
    return kernel && kernel.status !== 'dead' ? kernel : null;
  }

  get isConnected(): boolean {
    return this.kernel?.connectionStatus === 'connected';
  }

  /** When it is on already, this takes a new and thorough ledger. */
  start(): void {
    this.isOn = true;
    this.error = null;
    this.due = 'track';
    this.askWhatIsDue();
    this.changed.emit();
  }

  stop(): void {
    if (this.kernel) {
      this.pendingStops++;
      void ask(this.kernel, 'untrack')
        // A kernel that cannot answer is not tracking either.
        .catch(() => undefined)
        .finally(() => this.pendingStops--);
    }
    this.due = null;
    this.turnOff();
  }

  private turnOff(): void {
    this.isOn = false;
    sessionStorage.removeItem(this.storageKey);
    this.forget();
  }

  private get storageKey(): string {
    return `gpumagic:tracked:${this.session.session?.kernel?.id ?? ''}`;
  }

  /** Says what to ask the kernel for: its ledger if it is tracking, or to begin again if it has been restarted. */
  private async check(kernel: Kernel.IKernelConnection): Promise<'read' | 'track' | null> {
    const { isOn, process } = await readTracking(kernel);
    if (isOn) {
      sessionStorage.setItem(this.storageKey, process);
      return 'read';
    }
    const tracked = sessionStorage.getItem(this.storageKey);
    return tracked !== null && tracked !== process ? 'track' : null;
  }

  private forget(): void {
    this.latestRequest++;
    this.isQueued = false;
    this.snapshot = this.error = null;
    this.markers = [];
    this.changed.emit();
  }

  private onNewProcess(): void {
    if (this.isOn) {
      this.due = 'track';
    }
    this.forget();
    this.askWhatIsDue();
  }

  private onConnection(): void {
    // What the kernel announced while there was no connection is lost.
    this.due ??= 'check';
    this.askWhatIsDue();
    this.changed.emit();
  }

  private askWhatIsDue(): void {
    const { kernel, due } = this;
    if (due && kernel && this.isConnected && !this.events.isStarting) {
      this.due = null;
      void this.request(kernel, due);
    }
  }

  private async request(kernel: Kernel.IKernelConnection, kind: 'check' | 'track'): Promise<void> {
    const request = ++this.latestRequest;
    const update = (state: Partial<Pick<Tracking, 'isOn' | 'snapshot' | 'error' | 'isQueued'>>) => {
      if (request === this.latestRequest) {
        Object.assign(this, state);
        this.changed.emit();
      }
    };
    const options = { onQueued: (isQueued: boolean) => update({ isQueued }) };
    try {
      let snapshot = null;
      const action = kind === 'track' ? kind : await this.check(kernel);
      if (action) {
        update({ isOn: true });
        snapshot = await ask(kernel, action, options);
      }
      if (snapshot) {
        update({ snapshot, error: null });
      } else if (request === this.latestRequest) {
        this.turnOff();
      }
    } catch (error) {
      if (this.isOn) {
        update({ snapshot: null, error: messageOf(error), isQueued: false });
      }
    }
  }

  private onMessage(_: unknown, message: KernelMessage.IMessage): void {
    // A cell that ends ahead of this page's request to stop still reports.
    if (this.pendingStops > 0 || !KernelMessage.isCommMsgMsg(message) || message.content.comm_id !== CHANNEL) {
      return;
    }
    const report = message.content.data as unknown as CellReport | Stopped;
    if ('stopped' in report) {
      this.turnOff();
      return;
    }
    sessionStorage.setItem(this.storageKey, message.header.session);
    const cell = { time: Date.now(), cellId: report.cell_id, executionCount: report.execution_count };
    const markers = report.changes.map(change => ({ ...change, ...cell, serial: this.serial++ }));
    this.markers = [...this.markers, ...markers].slice(-MOST_MARKERS);
    this.isOn = true;
    this.snapshot = report;
    this.error = null;
    this.changed.emit();
  }
}
