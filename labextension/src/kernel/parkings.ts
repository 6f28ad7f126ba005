import { Signal } from '@lumino/signaling';

import type { Connector } from './connection';
import type { Notebooks } from './notebooks';
import { ask } from './request';
import { type Place, Steps } from './steps';

/** Each kernel's way off the GPU and back. Whether it is parked is for the server to say, since a cell can park too. */
export class Parkings extends Steps<{ stage: 'confirming' }> {
  readonly moved = new Signal<this, void>(this);

  constructor(connector: Connector, notebooks: Notebooks) {
    super(connector);
    // The cell tries to resume, and says itself how that went.
    notebooks.cellBegan.connect((_, kernelId) => {
      if (this.stepOf(kernelId)?.stage === 'failed') {
        this.dismiss(kernelId);
      }
    });
  }

  propose(kernelId: string, place: Place): void {
    this.begin(kernelId, place, { stage: 'confirming' });
  }

  /** Sets the idle time after which the kernel parks, with 0 for never. Gives what the kernel says of that. */
  async parkWhenIdle(kernelId: string, seconds: number): Promise<string> {
    const options = { arguments: { seconds } };
    const { lines } = await this.connector.run(kernelId, kernel => ask(kernel, 'park_when_idle', options));
    this.moved.emit();
    return lines.join(' ');
  }

  async move(kernelId: string, place: Place, move: 'park' | 'resume'): Promise<void> {
    await this.ask(kernelId, place, move, {}, ({ no_gpu_reason: error }) =>
      error ? { stage: 'failed', error } : null,
    );
    this.moved.emit();
  }
}
