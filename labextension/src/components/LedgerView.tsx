import React from 'react';

import { formatSize, joinFacts, keepUnits } from '../format';
import type { Ledger, Part, Row } from '../kernel/records';
import { Prose } from './Prose';
import { StackedBar } from './StackedBar';

const PARTS: [Part, string][] = [
  ['variable', 'Variables'],
  ['hidden', 'Hidden'],
  ['unnamed', 'Unnamed'],
  ['cache', 'Cache'],
  ['outside', 'Outside the pools'],
];

export function LedgerRow({ row }: { row: Row }) {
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
      {(remark || row.advice) && (
        <div className="gm-Indent gm-Detail">
          {keepUnits(remark)}
          {remark && row.advice && ' · '}
          <Prose text={row.advice} />
        </div>
      )}
    </li>
  );
}

export function LedgerView({ ledger }: { ledger: Ledger }) {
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
          <LedgerRow key={index} row={row} />
        ))}
      </ul>
      {ledger.notes.map(note => (
        <p key={note} className="gm-Detail">
          <Prose text={note} />
        </p>
      ))}
    </section>
  );
}
