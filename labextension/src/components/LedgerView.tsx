import { Button } from '@jupyterlab/ui-components';
import React, { type ReactNode } from 'react';

import { formatSize, joinFacts, keepUnits } from '../format';
import type { Ledger, Part, Row } from '../kernel/records';
import { Prose } from './Prose';
import { StackedBar } from './StackedBar';

const PARTS: [Part, string][] = [
  ['variable', 'Variables'],
  ['hidden', 'Held by no variable'],
  ['unnamed', 'Unnamed'],
  ['cache', 'Cache'],
  ['outside', 'Outside the pools'],
];

export function LedgerRow({ row, button }: { row: Row; button?: ReactNode }) {
  const shared = row.also_held_by.length > 0 && `also held by ${row.also_held_by.slice(0, 3).join(', ')}`;
  const remark = joinFacts(row.detail, shared);
  return (
    <li className="gm-Row">
      <div className="gm-Line">
        <span className={`gm-Swatch gm-mod-${row.part}`} />
        <span className={row.kind === 'variable' ? 'gm-Name gm-Code' : 'gm-Name gm-mod-whole'} title={row.name}>
          {row.name}
        </span>
        <span className="gm-Size">
          {row.estimated && '~'}
          {formatSize(row.size_bytes)}
        </span>
      </div>
      {(remark || row.advice || button) && (
        <div className="gm-Indent gm-Detail">
          {button}
          {keepUnits(remark)}
          {remark && row.advice && ' · '}
          <Prose text={row.advice} />
        </div>
      )}
    </li>
  );
}

interface Props {
  ledger: Ledger;
  /** Null while nothing can move. */
  moves: { offload: (name: string) => void; bringBack: (name: string) => void } | null;
}

function moveButton(row: Row, text: string, move: ((name: string) => void) | undefined) {
  return (
    move &&
    row.kind === 'variable' && (
      <Button minimal small aria-label={`${text.replace('…', '')} ${row.name}`} onClick={() => move(row.name)}>
        {text}
      </Button>
    )
  );
}

export function LedgerView({ ledger, moves }: Props) {
  const { offloaded } = ledger;
  const segments = PARTS.map(([kind, label]) => ({
    kind,
    label,
    bytes: ledger.rows.reduce((sum, row) => sum + (row.part === kind ? (row.size_bytes ?? 0) : 0), 0),
  }));
  return (
    <section className="gm-Ledger" aria-label={`Ledger of ${ledger.label}`}>
      <div className="gm-Line">
        <strong className="gm-Name">{ledger.label}</strong>
        <strong className="gm-Size">{formatSize(ledger.process_bytes)}</strong>
      </div>
      <StackedBar segments={segments} />
      <ul className="gm-List">
        {ledger.rows.map((row, index) => (
          <LedgerRow key={index} row={row} button={moveButton(row, 'Offload…', moves?.offload)} />
        ))}
      </ul>
      {offloaded.length > 0 && (
        <section className="gm-Offloaded" aria-label="Offloaded to host RAM">
          <div className="gm-Line">
            <strong className="gm-Name">In host RAM</strong>
            <strong className="gm-Size">
              {formatSize(offloaded.reduce((sum, row) => sum + (row.size_bytes ?? 0), 0))}
            </strong>
          </div>
          <ul className="gm-List">
            {offloaded.map((row, index) => (
              <LedgerRow key={index} row={row} button={moveButton(row, 'Bring back', moves?.bringBack)} />
            ))}
          </ul>
        </section>
      )}
      {ledger.notes.map(note => (
        <p key={note} className="gm-Detail">
          <Prose text={note} />
        </p>
      ))}
    </section>
  );
}
