import { Button } from '@jupyterlab/ui-components';
import React, { type ReactNode, useEffect, useRef } from 'react';

import { asSentence } from '../format';
import type { CommonStep, Steps } from '../kernel/steps';
import { Prose } from './Prose';

const ACTION = {
  preview: 'Reclaim',
  reclaim: 'Reclaim',
  park: 'Park',
  resume: 'Resume',
  offload: 'Offload',
  bring_back: 'Bring back',
};
const ASKING = {
  preview: 'Looking for what can go…',
  reclaim: 'Reclaiming…',
  park: 'Parking…',
  resume: 'Resuming…',
  offload: 'Offloading…',
  bring_back: 'Bringing it back…',
};

interface Props {
  label: string;
  steps: Pick<Steps<never>, 'dismiss' | 'isCutOff' | 'takeWishForFocus'>;
  kernelId: string;
  /** The box is scrolled into view whenever this changes. */
  step: CommonStep | { stage: 'confirming' | 'done' };
  /** Whose memory it is, where the row that says so can scroll out of sight. */
  owner: string | undefined;
  /** Missing while the user has no such choice. */
  confirm: (() => void) | null;
  /** What to show for a step that is not a common one. */
  children: ReactNode;
}

function textOf(step: Props['step'], isCutOff: boolean): string | null {
  if (step.stage === 'asking' && isCutOff) {
    return `There is no connection to the kernel. ${ACTION[step.request]} waits until it is back.`;
  }
  if (step.stage === 'asking') {
    return step.isQueued
      ? `The kernel is busy. ${ACTION[step.request]} waits until its cells have run.`
      : ASKING[step.request];
  }
  return step.stage === 'failed' ? asSentence(step.error) : null;
}

/** In the panel and not in a dialog, since a busy kernel may answer much later, while the user is typing. */
export function ActionBox({ label, steps, kernelId, step, owner, confirm, children }: Props) {
  const box = useRef<HTMLDivElement>(null);
  useEffect(() => {
    const opener = document.activeElement;
    return () => {
      if (opener instanceof HTMLElement && document.activeElement === document.body) {
        opener.focus();
      }
    };
  }, []);
  useEffect(() => {
    if (steps.takeWishForFocus(kernelId)) {
      box.current?.focus();
    }
    box.current?.scrollIntoView({ block: 'nearest' });
  }, [steps, kernelId, step]);

  const isCutOff = steps.isCutOff(kernelId);
  const text = textOf(step, isCutOff);
  const canDismiss = step.stage !== 'asking' || step.isQueued || isCutOff || step.request === 'preview';
  const onKeyDown = (event: React.KeyboardEvent) => {
    if (event.key === 'Escape' && canDismiss) {
      steps.dismiss(kernelId);
    }
  };
  return (
    // eslint-disable-next-line jsx-a11y/no-noninteractive-element-interactions -- Escape bubbles up from the buttons
    <div
      ref={box}
      className={`gm-Action gm-mod-${step.stage}`}
      role="group"
      aria-label={label}
      tabIndex={-1}
      onKeyDown={onKeyDown}
    >
      {owner !== undefined && <div className="gm-Detail">{owner}</div>}
      <div aria-live="polite">
        {text === null ? (
          children
        ) : (
          <p>
            <Prose text={text} />
          </p>
        )}
      </div>
      {canDismiss && (
        <div className="gm-Buttons">
          <Button className="jp-mod-styled jp-mod-reject" onClick={() => steps.dismiss(kernelId)}>
            {confirm || step.stage === 'asking' ? 'Cancel' : 'Close'}
          </Button>
          {confirm && (
            <Button className="jp-mod-styled jp-mod-accept" onClick={confirm}>
              {label}
            </Button>
          )}
        </div>
      )}
    </div>
  );
}
