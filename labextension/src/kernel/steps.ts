import { Signal } from '@lumino/signaling';

import type { Connector } from './connection';
import type { Answers } from './records';
import { askWhenFree, messageOf } from './request';

/** The section in which an action on a kernel was begun, and so is shown. */
export type Place = 'holders' | 'notebook';

type Request = 'preview' | 'reclaim' | 'park' | 'resume' | 'offload' | 'bring_back';

/** The steps that every action has. A request can be cancelled for as long as it is queued. */
export type CommonStep = { stage: 'asking'; request: Request; isQueued: boolean } | { stage: 'failed'; error: string };

interface Entry<Step> {
  place: Place;
  step: Step | CommonStep;
  wantsFocus: boolean;
}

/** For one kind of action, the step that each kernel has reached. */
export class Steps<Step extends { stage: 'confirming' | 'done' }> {
  readonly changed = new Signal<this, void>(this);

  private readonly entries = new Map<string, Entry<Step>>();

  constructor(protected readonly connector: Connector) {}

  of(kernelId: string, place: Place): Step | CommonStep | null {
    const entry = this.entries.get(kernelId);
    return entry?.place === place ? entry.step : null;
  }

  isCutOff(kernelId: string): boolean {
    return this.connector.isCutOff(kernelId);
  }

  /** True once after each click or command, so that a late answer never takes the focus from a cell. */
  takeWishForFocus(kernelId: string): boolean {
    const entry = this.entries.get(kernelId);
    const wantsFocus = entry?.wantsFocus === true;
    if (entry) {
      entry.wantsFocus = false;
    }
    return wantsFocus;
  }

  /** Also cancels a queued request. */
  dismiss(kernelId: string): void {
    if (this.entries.delete(kernelId)) {
      this.changed.emit();
    }
  }

  /** For what no longer says anything about the kernel. A request that is under way still gives its answer. */
  dismissUnlessAsking(kernelId: string): void {
    if (this.stepOf(kernelId)?.stage !== 'asking') {
      this.dismiss(kernelId);
    }
  }

  protected stepOf(kernelId: string): Step | CommonStep | undefined {
    return this.entries.get(kernelId)?.step;
  }

  /** Returns null while the kernel is being changed, which nothing may replace. */
  protected begin(kernelId: string, place: Place, step: Step | CommonStep): Entry<Step> | null {
    const current = this.stepOf(kernelId);
    const isChanging = current?.stage === 'asking' && current.request !== 'preview';
    const entry = isChanging ? null : { place, step, wantsFocus: true };
    if (entry) {
      this.entries.set(kernelId, entry);
      this.changed.emit();
    }
    return entry;
  }

  /** `next` turns the answer into the step to show, if any. */
  protected async ask<Kind extends Request>(
    kernelId: string,
    place: Place,
    request: Kind,
    args: object,
    next: (answer: Answers[Kind]) => Step | CommonStep | null,
  ): Promise<void> {
    const entry = this.begin(kernelId, place, { stage: 'asking', request, isQueued: false });
    if (!entry) {
      return;
    }
    const isWanted = () => this.entries.get(kernelId) === entry;
    const show = (step: Step | CommonStep | null) => {
      if (step) {
        entry.step = step;
        this.changed.emit();
      } else if (isWanted()) {
        this.dismiss(kernelId);
      }
    };
    const onQueued = (isQueued: boolean) => show({ stage: 'asking', request, isQueued });
    try {
      const step = next(
        await this.connector.run(kernelId, kernel =>
          askWhenFree(kernel, request, { arguments: args, onQueued }, isWanted),
        ),
      );
      // If Cancel came a moment too late, the user must hear what was done.
      if (step?.stage === 'done' && !this.entries.has(kernelId)) {
        this.entries.set(kernelId, entry);
      }
      show(step);
    } catch (error) {
      show({ stage: 'failed', error: messageOf(error) });
    }
  }
}
