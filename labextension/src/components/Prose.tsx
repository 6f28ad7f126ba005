import React from 'react';

import { keepUnits } from '../format';

/** Text in which commands stand between backticks. */
export function Prose({ text }: { text: string }) {
  const show = (piece: string, index: number) => (index % 2 ? <code key={index}>{piece}</code> : keepUnits(piece));
  return <>{text.split('`').map(show)}</>;
}
