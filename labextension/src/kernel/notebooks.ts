import { type ISessionContext, Notification } from '@jupyterlab/apputils';
import type { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';
import { Signal } from '@lumino/signaling';

import { Tracking } from './tracking';

/** The notebooks that are open in this page, with the tracking of each. */
export class Notebooks {
  readonly changed = new Signal<this, void>(this);
  /** These two give the kernel's ID. */
  readonly cellBegan = new Signal<this, string>(this);
  readonly processChanged = new Signal<this, string>(this);

  // Several views of one notebook share a session.
  private readonly trackings = new Map<ISessionContext, Tracking>();

  constructor(private readonly tracker: INotebookTracker | null) {
    tracker?.forEach(panel => this.trackingOf(panel));
    tracker?.widgetAdded.connect((_, panel) => this.trackingOf(panel));
    tracker?.currentChanged.connect(() => this.changed.emit());
  }

  get active(): Tracking | null {
    const panel = this.tracker?.currentWidget;
    return panel && !panel.isDisposed ? this.trackingOf(panel) : null;
  }

  get activeKernelId(): string | null {
    return this.active?.kernel?.id ?? null;
  }

  using(kernelId: string): Tracking[] {
    return [...this.trackings.values()].filter(tracking => tracking.kernel?.id === kernelId);
  }

  /** The ID of the widget that shows this notebook, if it is open. */
  widgetOf(path: string): string | null {
    return this.tracker?.find(panel => panel.context.path === path)?.id ?? null;
  }

  /** Tracks the active notebook, or else the first to become active. */
  trackFirst(): void {
    if (this.active) {
      this.changed.disconnect(this.trackFirst, this);
      this.active.start();
    } else {
      this.changed.connect(this.trackFirst, this);
    }
  }

  /** Returns the ID of the widget that shows the cell. */
  revealCell(cellId: string | null): string | null {
    const panel = this.tracker?.currentWidget;
    const index = panel?.content.widgets.findIndex(cell => cell.model.id === cellId) ?? -1;
    if (!panel || index < 0) {
      Notification.info('That cell is no longer in this notebook.', { autoClose: 3000 });
      return null;
    }
    panel.content.deselectAll();
    panel.content.activeCellIndex = index;
    void panel.content.scrollToItem(index, 'center');
    return panel.id;
  }

  private trackingOf({ sessionContext: session }: NotebookPanel): Tracking {
    const known = this.trackings.get(session);
    if (known) {
      return known;
    }
    const tracking = new Tracking(session);
    const passOn = (signal: Signal<this, string>) => () => {
      if (tracking.kernel) {
        signal.emit(tracking.kernel.id);
      }
    };
    this.trackings.set(session, tracking);
    tracking.changed.connect(() => this.changed.emit());
    tracking.events.cellBegan.connect(passOn(this.cellBegan));
    tracking.events.processChanged.connect(passOn(this.processChanged));
    session.propertyChanged.connect(() => this.changed.emit());
    session.disposed.connect(() => this.trackings.delete(session));
    return tracking;
  }
}
