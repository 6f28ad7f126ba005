import { Signal } from '@lumino/signaling';

import type { Connector } from './connection';
import type { Notebooks } from './notebooks';
import { Steps } from './steps';

export type Offload = { stage: 'confirming'; name: string } | { stage: 'done'; lines: string[] };

/** Moves one of a notebook's variables to host RAM, or back. */
export class Offloads extends Steps<Offload> {
  readonly moved = new Signal<this, void>(this);

  constructor(connector: Connector, notebooks: Notebooks) {
    super(connector);
    // After a cell, the name may mean something else, and the result says nothing about now.
    notebooks.cellBegan.connect((_, kernelId) => this.dismissUnlessAsking(kernelId));
  }

  propose(kernelId: string, name: string): void {
    this.begin(kernelId, 'notebook', { stage: 'confirming', name });
  }

  async move(kernelId: string, name: string, move: 'offload' | 'bring_back'): Promise<void> {
    await this.ask(kernelId, 'notebook', move, { name }, ({ lines }) => ({ stage: 'done', lines }));
    this.moved.emit();
  }
}
