import { Clipboard, Notification } from '@jupyterlab/apputils';
import { Button } from '@jupyterlab/ui-components';
import React from 'react';

import { formatDuration, formatSize, joinFacts } from '../format';
import type { Models } from '../models';
import { type Holder, parkedSize, type PlacedProcess } from '../server/holders';
import type { IdleStatus, KernelStatus } from '../server/records';
import { ParkBox } from './ParkBox';
import { ReclaimBox } from './ReclaimBox';

function activityOf({ execution_state, idle_seconds }: KernelStatus): string {
  return idle_seconds === null || idle_seconds < 60 ? execution_state : `idle ${formatDuration(idle_seconds)}`;
}

function countdownOf({ parks_in_seconds: seconds, above_percent: percent, busy_with, refusal }: IdleStatus): string {
  if (seconds === null) {
    return busy_with ? `kept on the GPU by ${busy_with}` : refusal && 'could not park';
  }
  const when = seconds < 1 ? 'soon' : `in ${formatDuration(seconds)}`;
  return `parks ${when}${percent ? ` if the GPU is over ${percent}% full` : ''}`;
}

function copy(command: string): void {
  Clipboard.copyToSystem(command);
  Notification.info(`Copied “${command}”. Run it in a terminal.`, { autoClose: 3000 });
}

function Trouble({ process: { stopped, orphaned, end_command: command, pid } }: { process: PlacedProcess }) {
  return (
    <div className="gm-Line gm-Trouble">
      {stopped && <span className="gm-Flag">stopped</span>}
      {orphaned && <span className="gm-Flag">orphaned</span>}
      {command === null ? (
        <span className="gm-Detail">Ask its owner to end {pid}.</span>
      ) : (
        <>
          <code className="gm-Name" title={command}>
            {command}
          </code>
          <Button minimal small aria-label={`Copy ${command}`} onClick={() => copy(command)}>
            Copy
          </Button>
        </>
      )}
    </div>
  );
}

interface Props extends Models {
  holder: Holder;
  namesGpus: boolean;
}

function KernelButtons(props: Props & { kernel: KernelStatus; isParked: boolean }) {
  const { holder, kernel, isParked, reclaims, parkings, actions } = props;
  const button = (text: string, label: string, onClick: () => unknown) => (
    <Button minimal small aria-label={`${label} ${holder.name}`} onClick={() => void onClick()}>
      {text}
    </Button>
  );
  return (
    <div className="gm-Line gm-KernelButtons">
      {!isParked && button('Reclaim…', 'Reclaim from', () => reclaims.preview(kernel.id, 'holders'))}
      {isParked
        ? button('Resume', 'Resume', () => parkings.move(kernel.id, 'holders', 'resume'))
        : button('Park…', 'Park', () => parkings.propose(kernel.id, 'holders'))}
      {button('Shut down…', 'Shut down', () => actions.shutDown(kernel, holder))}
    </div>
  );
}

export function HolderRow(props: Props) {
  const { holder, namesGpus, notebooks, reclaims, parkings, actions } = props;
  const { kernel, name, processes } = holder;
  const [first] = processes;
  const path = kernel?.notebooks[0];
  const kind = !kernel ? 'others' : kernel.id === notebooks.activeKernelId ? 'mine' : 'notebooks';
  const only = processes.length === 1 ? first : undefined;
  const isFamily = processes.some(process => process.pid !== first?.pid);
  const troubled = new Map(processes.filter(one => one.stopped || one.orphaned).map(one => [one.pid, one]));
  const parked = parkedSize(processes);
  const idle = processes.find(process => process.idle)?.idle;
  const away = parked !== null && `${formatSize(parked)} in host RAM`;
  const facts = kernel
    ? joinFacts(away, activityOf(kernel), idle && !away && countdownOf(idle), namesGpus && only?.gpuLabel)
    : joinFacts(away, namesGpus && only?.gpuLabel, first && `PID ${first.pid}`, first?.user, first?.command);

  return (
    <li className="gm-Holder">
      <div className="gm-Line">
        <span className={`gm-Swatch gm-mod-${kind}`} />
        {path === undefined ? (
          <span className="gm-Name">{name}</span>
        ) : (
          <button
            className="gm-Name gm-mod-whole gm-Link"
            title={`Open ${path}`}
            onClick={() => void actions.open(path)}
          >
            {name}
          </button>
        )}
        <span className="gm-Size">{formatSize(holder.size)}</span>
      </div>
      <div className="gm-Indent">
        <div className="gm-Line">
          <span className={kernel ? 'gm-Name gm-Detail gm-mod-whole' : 'gm-Name gm-Detail'} title={facts}>
            {facts}
          </span>
          {parked !== null && <span className="gm-Flag gm-mod-parked">parked</span>}
        </div>
        {processes.map(process => (
          <React.Fragment key={`${process.gpuLabel} ${process.pid}`}>
            {!only && (
              <div className="gm-Line gm-Detail">
                <span className="gm-Name gm-mod-whole" title={process.command ?? undefined}>
                  {joinFacts(
                    namesGpus && process.gpuLabel,
                    isFamily && process.name,
                    isFamily && `PID\u00a0${process.pid}`,
                  )}
                </span>
                <span className="gm-Size">{formatSize(process.size_bytes)}</span>
              </div>
            )}
            {troubled.get(process.pid) === process && <Trouble process={process} />}
          </React.Fragment>
        ))}
        {kernel && <KernelButtons {...props} kernel={kernel} isParked={parked !== null} />}
      </div>
      {kernel && <ReclaimBox reclaims={reclaims} kernelId={kernel.id} place="holders" owner={name} />}
      {kernel && <ParkBox parkings={parkings} kernelId={kernel.id} place="holders" owner={name} />}
    </li>
  );
}
