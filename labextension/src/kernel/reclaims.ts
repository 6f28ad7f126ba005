import { Signal } from '@lumino/signaling';

import type { Connector, Place } from './connection';
import type { Notebooks } from './notebooks';
import type { Reset } from './records';
import { ask, messageOf } from './request';

type Stage =
  | { stage: 'previewing' | 'reclaiming'; isQueued: boolean }
  | { stage: 'confirming'; reset: Reset; isRevised: boolean }
  | { stage: 'done'; reset: Reset }
  | { stage: 'failed'; error: string };

export type Reclaim = Stage & { place: Place };

/** Each kernel's reclaim, from preview through confirmation to result. */
export class Reclaims {
  readonly changed = new Signal<this, void>(this);
  readonly freed = new Signal<this, void>(this);

  private readonly reclaims = new Map<string, Reclaim>();

  constructor(
    private readonly connector: Connector,
    private readonly notebooks: Notebooks,
  ) {
    // What was freed before a cell says nothing about now.
    notebooks.cellBegan.connect((_, { kernel }) => {
      if (kernel && this.reclaims.get(kernel.id)?.stage === 'done') {
        this.dismiss(kernel.id);
      }
    });
  }

  of(kernelId: string, place: Place): Reclaim | null {
    const reclaim = this.reclaims.get(kernelId);
    return reclaim?.place === place ? reclaim : null;
  }

  preview(kernelId: string, place: Place): void {
    if (this.reclaims.get(kernelId)?.stage !== 'reclaiming') {
      void this.run(kernelId, place, null);
    }
  }

  confirm(kernelId: string): void {
    const reclaim = this.reclaims.get(kernelId);
    if (reclaim?.stage === 'confirming') {
      void this.run(kernelId, reclaim.place, reclaim.reset);
    }
  }

  dismiss(kernelId: string): void {
    this.reclaims.delete(kernelId);
    this.changed.emit();
  }

  private async run(kernelId: string, place: Place, accepted: Reset | null): Promise<void> {
    const stage = accepted ? 'reclaiming' : 'previewing';
    let shown = this.reclaims.get(kernelId);
    // An answer is dropped if the user has cancelled or begun again since.
    const show = (next: Stage) => {
      if (this.reclaims.get(kernelId) === shown) {
        shown = { ...next, place };
        this.reclaims.set(kernelId, shown);
        this.changed.emit();
      }
    };
    show({ stage, isQueued: false });
    const onQueued = (isQueued: boolean) => show({ stage, isQueued });
    try {
      const reset = await this.connector.run(kernelId, kernel =>
        accepted
          ? ask(kernel, 'reclaim', { arguments: { accepted: accepted.losses }, onQueued })
          : ask(kernel, 'preview', { onQueued }),
      );
      show(reset.dry_run ? { stage: 'confirming', reset, isRevised: accepted !== null } : { stage: 'done', reset });
      if (!reset.dry_run) {
        this.freed.emit();
        for (const tracking of this.notebooks.using(kernelId).filter(one => one.isOn)) {
          tracking.start();
        }
      }
    } catch (error) {
      show({ stage: 'failed', error: messageOf(error) });
    }
  }
}
