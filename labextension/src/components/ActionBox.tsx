import { Button } from '@jupyterlab/ui-components';
import React, { type ReactNode, useEffect, useRef } from 'react';

interface Props {
  label: string;
  /** The box is scrolled into view whenever this changes. */
  state: { stage: string };
  /** Whose memory it is, where the row that says so can scroll out of sight. */
  owner: string | undefined;
  /** Each is missing while the user has no such choice. */
  dismiss: { label: string; run: () => void } | null;
  confirm: (() => void) | null;
  children: ReactNode;
}

/** In the panel and not in a dialog, since a busy kernel may answer much later, while the user is typing. */
export function ActionBox({ label, state, owner, dismiss, confirm, children }: Props) {
  const box = useRef<HTMLDivElement>(null);
  useEffect(() => {
    const opener = document.activeElement;
    const node = box.current;
    // Focus is never taken from a cell, and goes back to where it came from.
    if (node?.closest('.gm-Panel')?.contains(opener)) {
      node.focus();
    }
    return () => {
      if (opener instanceof HTMLElement && document.activeElement === document.body) {
        opener.focus();
      }
    };
  }, []);
  useEffect(() => {
    box.current?.scrollIntoView({ block: 'nearest' });
  }, [state]);

  const onConfirm = () => {
    box.current?.focus();
    confirm?.();
  };
  const onKeyDown = (event: React.KeyboardEvent) => {
    if (event.key === 'Escape') {
      dismiss?.run();
    }
  };
  return (
    // eslint-disable-next-line jsx-a11y/no-noninteractive-element-interactions -- Escape bubbles up from the buttons
    <div
      ref={box}
      className={`gm-Action gm-mod-${state.stage}`}
      role="group"
      aria-label={label}
      tabIndex={-1}
      onKeyDown={onKeyDown}
    >
      {owner !== undefined && (
        <div className="gm-Name gm-Detail" title={owner}>
          {owner}
        </div>
      )}
      <div aria-live="polite">{children}</div>
      {dismiss && (
        <div className="gm-Buttons">
          <Button className="jp-mod-styled jp-mod-reject" onClick={dismiss.run}>
            {dismiss.label}
          </Button>
          {confirm && (
            <Button className="jp-mod-styled jp-mod-accept" onClick={onConfirm}>
              {label}
            </Button>
          )}
        </div>
      )}
    </div>
  );
}
