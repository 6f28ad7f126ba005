import React, { useState } from 'react';

import { formatDuration } from '../format';
import type { Parkings } from '../kernel/parkings';
import { messageOf } from '../kernel/request';
import { Prose } from './Prose';

interface Props {
  parkings: Parkings;
  kernelId: string;
  /** The idle time after which the server says that it parks, or 0. */
  parkSeconds: number;
}

/** The user's last click. The server hears of it a moment later, and says nothing of a kernel that does not park. */
interface Choice {
  isOn: boolean;
  seconds: number;
  /** What the server said at the time. */
  before: number;
  note: string;
}

export function IdleSwitch({ parkings, kernelId, parkSeconds }: Props) {
  const [choice, setChoice] = useState<Choice | null>(null);
  if (choice && parkSeconds !== choice.before) {
    setChoice(parkSeconds ? null : { ...choice, before: 0 });
  }
  const seconds = choice?.seconds ?? parkSeconds;
  if (!seconds) {
    return null;
  }
  const choose = async (isOn: boolean) => {
    setChoice({ isOn, seconds, before: parkSeconds, note: '' });
    try {
      const note = await parkings.parkWhenIdle(kernelId, isOn ? seconds : 0);
      setChoice(latest => latest && { ...latest, note: isOn ? '' : note });
    } catch (error) {
      setChoice(latest => latest && { ...latest, isOn: !isOn, note: messageOf(error) });
    }
  };
  return (
    <div className="gm-Ledger">
      <label className="gm-Line">
        <input type="checkbox" checked={choice?.isOn ?? true} onChange={event => void choose(event.target.checked)} />
        Park after {formatDuration(seconds)} idle
      </label>
      <p className="gm-Detail" role="status">
        <Prose text={choice?.note || 'Its GPU memory then waits in host RAM, and all variables stay intact.'} />
      </p>
    </div>
  );
}
