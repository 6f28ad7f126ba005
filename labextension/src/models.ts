import type { Actions } from './actions';
import type { Notebooks } from './kernel/notebooks';
import type { Offloads } from './kernel/offloads';
import type { Parkings } from './kernel/parkings';
import type { Reclaims } from './kernel/reclaims';
import type { Monitor } from './server/monitor';

/** All that the components read and act on. */
export interface Models {
  monitor: Monitor;
  notebooks: Notebooks;
  reclaims: Reclaims;
  parkings: Parkings;
  offloads: Offloads;
  actions: Actions;
}
