import { Button } from '@jupyterlab/ui-components';
import React, { useRef } from 'react';

import { asSentence } from '../format';
import type { Tracking } from '../kernel/tracking';
import type { Models } from '../models';
import { childrenOf, idleStatusOf, isParked, shortPath } from '../server/holders';
import { ChildProcesses } from './ChildProcesses';
import { IdleSwitch } from './IdleSwitch';
import { LedgerView } from './LedgerView';
import { Notice } from './Notice';
import { OffloadBox } from './OffloadBox';
import { ParkBox } from './ParkBox';
import { Prose } from './Prose';
import { RecentCells } from './RecentCells';
import { ReclaimBox } from './ReclaimBox';

const PARKED =
  'This notebook is parked, with its GPU data in host RAM and all variables intact. Running a cell resumes it.';
const FREED = 'This notebook freed memory while it was idle. These figures update after the next cell.';

function button(text: string, onClick: () => unknown) {
  return (
    <Button className="jp-mod-styled gm-mod-outlined" onClick={() => void onClick()}>
      {text}
    </Button>
  );
}

function hintFor({ kernel, isOn, isQueued, events, snapshot }: Tracking, isCutOff: boolean): string | null {
  if (!kernel) {
    return 'This notebook has no running kernel.';
  }
  if (!isOn) {
    return 'Track this notebook to see which variables hold GPU memory, and which cell allocated it.';
  }
  if (isCutOff && (snapshot || isQueued)) {
    return `There is no connection to the kernel${snapshot ? ', so these figures may be out of date' : ''}.`;
  }
  if (isQueued) {
    return 'The kernel is busy. Its memory is read when its cells have run.';
  }
  if (!snapshot) {
    return "Reading the kernel's memory…";
  }
  if (snapshot.no_gpu_reason) {
    return asSentence(snapshot.no_gpu_reason);
  }
  if (events.isInLongCell) {
    return 'Updates when the cell ends.';
  }
  return snapshot.ledgers.length === 0 ? 'Tracking is on. The kernel holds no GPU memory yet.' : null;
}

export function NotebookSection({ monitor, notebooks, reclaims, parkings, offloads, actions }: Models) {
  const heading = useRef<HTMLDivElement>(null);
  const tracking = notebooks.active;
  if (!tracking) {
    return <p className="gm-Hint">Open a notebook to see what holds its GPU memory.</p>;
  }
  const { kernel, session, snapshot, error, isOn } = tracking;
  const parked = kernel !== null && isParked(monitor.status, kernel.id);
  const isCutOff = !tracking.isConnected || monitor.fault === 'unreachable';
  const idle = kernel && idleStatusOf(monitor.status, kernel.id);
  const children = kernel && snapshot ? childrenOf(monitor.status, kernel.id, snapshot.pid) : [];
  // An idle kernel sends no ledger, since Jupyter would count that as activity.
  const hasFreed = snapshot !== null && idle?.has_freed === true;
  const isStale = isCutOff || hasFreed || tracking.events.isInLongCell;
  const hint = parked ? PARKED : hasFreed ? FREED : error === null ? hintFor(tracking, isCutOff) : null;
  const moves =
    kernel && !parked
      ? {
          offload: (name: string) => offloads.propose(kernel.id, name),
          bringBack: (name: string) => void offloads.move(kernel.id, name, 'bring_back'),
        }
      : null;
  const track = () => {
    // The button is about to go, and the keyboard's place would go with it.
    heading.current?.focus();
    tracking.start();
  };
  return (
    <>
      <div ref={heading} className="gm-Line gm-Heading" tabIndex={-1}>
        <span className="gm-Name gm-mod-whole" title={session.path}>
          {shortPath(session.path, monitor.status)}
        </span>
        {kernel && (
          <span className="gm-Line">
            {!parked && button('Reclaim…', () => reclaims.preview(kernel.id, 'notebook'))}
            {parked
              ? button('Resume', () => parkings.move(kernel.id, 'notebook', 'resume'))
              : button('Park…', () => parkings.propose(kernel.id, 'notebook'))}
          </span>
        )}
      </div>
      {kernel && <ReclaimBox key={kernel.id} reclaims={reclaims} kernelId={kernel.id} place="notebook" />}
      {kernel && <ParkBox key={`park ${kernel.id}`} parkings={parkings} kernelId={kernel.id} place="notebook" />}
      {kernel && <OffloadBox key={`offload ${kernel.id}`} offloads={offloads} kernelId={kernel.id} />}
      {error !== null && <Notice title="This notebook cannot be tracked" text={asSentence(error)} />}
      {idle?.refusal && <Notice title="Not parked while idle" text={idle.refusal} tone="info" />}
      {hint !== null && (
        <p className="gm-Hint" role="status">
          <Prose text={hint} />
        </p>
      )}
      {kernel && !parked && (!isOn || error !== null) && (
        <div className="gm-Invitation">
          <Button className="jp-mod-styled jp-mod-accept" onClick={track}>
            {isOn ? 'Try again' : 'Track this notebook'}
          </Button>
        </div>
      )}
      <div className={snapshot && isStale ? 'gm-mod-stale' : undefined}>
        {snapshot?.ledgers.map(ledger => (
          <LedgerView key={ledger.uuid} ledger={ledger} moves={moves} />
        ))}
      </div>
      {children.length > 0 && <ChildProcesses processes={children} />}
      {kernel && idle && idle.last_park_seconds > 0 && (
        <IdleSwitch key={`idle ${kernel.id}`} parkings={parkings} kernelId={kernel.id} idle={idle} />
      )}
      <RecentCells markers={tracking.markers} onReveal={cellId => actions.revealCell(cellId)} />
    </>
  );
}
