import React from 'react';

import { formatDuration } from '../format';
import type { IdleStatus } from '../server/records';

/** When an idle kernel parks by itself. */
export function Countdown({ idle: { parks_in_seconds: seconds, above_percent, refusal } }: { idle: IdleStatus }) {
  if (seconds === null) {
    return refusal ? (
      <div className="gm-Detail" title={refusal.replace(/`/g, '')}>
        could not park
      </div>
    ) : null;
  }
  const when = seconds < 1 ? 'soon' : `in ${formatDuration(seconds)}`;
  return (
    <div className="gm-Detail">
      parks {when}
      {above_percent > 0 && ` if the GPU is over ${above_percent}% full`}
    </div>
  );
}
