import type { ISessionContext } from '@jupyterlab/apputils';
import { type Kernel, KernelMessage } from '@jupyterlab/services';
import { Signal } from '@lumino/signaling';

const LONG_CELL_MS = 1000;
const STARTING: Kernel.Status[] = ['starting', 'restarting', 'autorestarting'];

/** What a notebook's kernel is doing, whichever page or tool asked it to. */
export class KernelEvents {
  readonly changed = new Signal<this, void>(this);
  readonly cellBegan = new Signal<this, void>(this);
  /** The kernel has died, been restarted or been replaced. */
  readonly processChanged = new Signal<this, void>(this);
  /** A cell has been running for a while. */
  isInLongCell = false;

  private runningCell: { requestId: string | undefined; timer: number } | null = null;
  // Each process names itself in its messages. Nothing else tells a page of a restart that it did not ask for.
  private process: string | null = null;
  private endedProcess: string | null = null;

  constructor(private readonly session: ISessionContext) {
    session.kernelChanged.connect(this.onProcessEnded, this);
    session.statusChanged.connect(this.onStatus, this);
    session.iopubMessage.connect(this.onMessage, this);
  }

  get isStarting(): boolean {
    return STARTING.includes(this.session.session?.kernel?.status ?? 'unknown');
  }

  private onStatus(_: unknown, status: Kernel.Status): void {
    if (status === 'dead' || STARTING.includes(status)) {
      this.onProcessEnded();
    }
  }

  private onProcessEnded(): void {
    this.endedProcess = this.process ?? this.endedProcess;
    this.process = null;
    this.endCell();
    this.processChanged.emit();
  }

  /** The kernel's status will not do for cells: a widget's message makes it idle in the middle of one. */
  private onMessage(_: unknown, message: KernelMessage.IMessage): void {
    const requestId = (message.parent_header as Partial<KernelMessage.IHeader>).msg_id;
    if (KernelMessage.isExecuteInputMsg(message)) {
      this.endCell();
      this.runningCell = { requestId, timer: window.setTimeout(() => this.setInLongCell(true), LONG_CELL_MS) };
      this.cellBegan.emit();
    } else if (KernelMessage.isStatusMsg(message) && requestId !== undefined) {
      // A status that answers no request may be the server's.
      this.noteProcess(message.header.session);
      if (requestId === this.runningCell?.requestId) {
        this.endCell();
      }
    }
  }

  private noteProcess(process: string): void {
    if (process !== this.process && process !== this.endedProcess) {
      if (this.process !== null) {
        this.onProcessEnded();
      }
      this.process = process;
    }
  }

  private endCell(): void {
    window.clearTimeout(this.runningCell?.timer);
    this.runningCell = null;
    this.setInLongCell(false);
  }

  private setInLongCell(isInLongCell: boolean): void {
    if (this.isInLongCell !== isInLongCell) {
      this.isInLongCell = isInLongCell;
      this.changed.emit();
    }
  }
}
