import { Signal } from '@lumino/signaling';

import type { Connector, Place } from './connection';
import type { Notebooks } from './notebooks';
import { ask, messageOf } from './request';

type Move = 'park' | 'resume';

type Stage = { stage: 'confirming' } | { stage: Move; isQueued: boolean } | { stage: 'failed'; error: string };

export type Parking = Stage & { place: Place };

/** Each kernel's way off the GPU and back. Whether it is parked is for the server to say, since a cell can park too. */
export class Parkings {
  readonly changed = new Signal<this, void>(this);
  readonly moved = new Signal<this, void>(this);

  private readonly parkings = new Map<string, Parking>();

  constructor(
    private readonly connector: Connector,
    notebooks: Notebooks,
  ) {
    // The cell tries to resume, and says itself how that went.
    notebooks.cellBegan.connect((_, { kernel }) => {
      if (kernel && this.parkings.get(kernel.id)?.stage === 'failed') {
        this.dismiss(kernel.id);
      }
    });
  }

  of(kernelId: string, place: Place): Parking | null {
    const parking = this.parkings.get(kernelId);
    return parking?.place === place ? parking : null;
  }

  propose(kernelId: string, place: Place): void {
    if (!this.isMoving(kernelId)) {
      this.show(kernelId, { stage: 'confirming', place });
    }
  }

  async move(kernelId: string, place: Place, move: Move): Promise<void> {
    if (this.isMoving(kernelId)) {
      return;
    }
    const onQueued = (isQueued: boolean) => {
      if (this.isMoving(kernelId)) {
        this.show(kernelId, { stage: move, isQueued, place });
      }
    };
    this.show(kernelId, { stage: move, isQueued: false, place });
    try {
      const { no_gpu_reason } = await this.connector.run(kernelId, kernel => ask(kernel, move, { onQueued }));
      if (no_gpu_reason) {
        throw new Error(no_gpu_reason);
      }
      this.dismiss(kernelId);
    } catch (error) {
      this.show(kernelId, { stage: 'failed', error: messageOf(error), place });
    }
    this.moved.emit();
  }

  dismiss(kernelId: string): void {
    this.parkings.delete(kernelId);
    this.changed.emit();
  }

  private isMoving(kernelId: string): boolean {
    const stage = this.parkings.get(kernelId)?.stage;
    return stage === 'park' || stage === 'resume';
  }

  private show(kernelId: string, parking: Parking): void {
    this.parkings.set(kernelId, parking);
    this.changed.emit();
  }
}
