import React, { useState } from 'react';

import { formatDuration } from '../format';
import type { Parkings } from '../kernel/parkings';
import { messageOf } from '../kernel/request';
import type { IdleStatus } from '../server/records';
import { Prose } from './Prose';

const EXPLANATION = 'Its GPU memory then waits in host RAM, and all variables stay intact.';

interface Props {
  parkings: Parkings;
  kernelId: string;
  idle: IdleStatus;
}

/** What the kernel answered to a click. It holds only while the switch is in that position. */
interface Answer {
  isOn: boolean;
  text: string;
}

export function IdleSwitch({ parkings, kernelId, idle }: Props) {
  // The server hears of a click a moment later.
  const [wanted, setWanted] = useState<boolean | null>(null);
  const [answer, setAnswer] = useState<Answer | null>(null);
  const isSet = idle.park_seconds > 0;
  if (wanted === isSet) {
    setWanted(null);
  }
  const isOn = wanted ?? isSet;
  const choose = async (choice: boolean) => {
    setWanted(choice);
    setAnswer(null);
    try {
      const text = await parkings.parkWhenIdle(kernelId, choice ? idle.last_park_seconds : 0);
      setAnswer(choice ? null : { isOn: false, text });
    } catch (error) {
      setWanted(null);
      setAnswer({ isOn: isSet, text: messageOf(error) });
    }
  };
  return (
    <div className="gm-Ledger">
      <label className="gm-Line">
        <input type="checkbox" checked={isOn} onChange={event => void choose(event.target.checked)} />
        Park after {formatDuration(idle.last_park_seconds)} idle
      </label>
      <p className="gm-Detail" role="status">
        <Prose text={answer?.isOn === isOn ? answer.text : EXPLANATION} />
      </p>
    </div>
  );
}
