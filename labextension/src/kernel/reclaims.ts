import { Signal } from '@lumino/signaling';

import type { Connector } from './connection';
import type { Notebooks } from './notebooks';
import type { Reset } from './records';
import { type Place, Steps } from './steps';

export type Reclaim = { stage: 'confirming'; reset: Reset; isRevised: boolean } | { stage: 'done'; reset: Reset };

/** Each kernel's reclaim, from preview through confirmation to result. */
export class Reclaims extends Steps<Reclaim> {
  readonly freed = new Signal<this, void>(this);

  constructor(
    connector: Connector,
    private readonly notebooks: Notebooks,
  ) {
    super(connector);
    // What was freed before a cell says nothing about now.
    notebooks.cellBegan.connect((_, kernelId) => {
      if (this.stepOf(kernelId)?.stage === 'done') {
        this.dismiss(kernelId);
      }
    });
  }

  preview(kernelId: string, place: Place): void {
    void this.ask(kernelId, place, 'preview', {}, reset => ({ stage: 'confirming', reset, isRevised: false }));
  }

  confirm(kernelId: string, place: Place, { losses }: Reset): void {
    void this.ask(kernelId, place, 'reclaim', { accepted: losses }, reset => {
      if (reset.dry_run) {
        return { stage: 'confirming', reset, isRevised: true };
      }
      this.freed.emit();
      for (const tracking of this.notebooks.using(kernelId).filter(one => one.isOn)) {
        tracking.start();
      }
      return { stage: 'done', reset };
    });
  }
}
