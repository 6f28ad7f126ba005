import type { JupyterFrontEnd } from '@jupyterlab/application';
import { closeIcon, refreshIcon } from '@jupyterlab/ui-components';

import type { Models } from './models';

export const Command = {
  show: 'gpumagic:show',
  track: 'gpumagic:track',
  refresh: 'gpumagic:refresh',
  untrack: 'gpumagic:untrack',
  reclaim: 'gpumagic:reclaim',
  park: 'gpumagic:park',
  resume: 'gpumagic:resume',
} as const;

export function addCommands(
  { commands }: JupyterFrontEnd,
  { notebooks, reclaims, parkings }: Models,
  show: (section?: 'notebook') => void,
): void {
  const isTracked = () => notebooks.active?.isOn === true;

  commands.addCommand(Command.show, { label: 'GPU Memory', execute: () => show() });
  commands.addCommand(Command.track, {
    label: 'Track GPU Memory of This Notebook',
    isEnabled: () => notebooks.active?.isOn === false,
    execute: () => {
      notebooks.active?.start();
      show('notebook');
    },
  });
  commands.addCommand(Command.refresh, {
    label: 'Refresh GPU Memory of This Notebook',
    caption: 'Search again for what holds memory',
    icon: refreshIcon,
    isEnabled: isTracked,
    execute: () => notebooks.active?.start(),
  });
  commands.addCommand(Command.untrack, {
    label: 'Stop Tracking GPU Memory of This Notebook',
    caption: 'Stop tracking',
    icon: closeIcon,
    isEnabled: isTracked,
    execute: () => notebooks.active?.stop(),
  });

  const addKernelCommand = (id: string, label: string, run: (kernelId: string) => unknown) =>
    commands.addCommand(id, {
      label,
      isEnabled: () => notebooks.activeKernelId !== null,
      execute: () => {
        if (notebooks.activeKernelId !== null) {
          show('notebook');
          void run(notebooks.activeKernelId);
        }
      },
    });
  addKernelCommand(Command.reclaim, 'Reclaim GPU Memory…', id => reclaims.preview(id, 'notebook'));
  addKernelCommand(Command.park, 'Park This Notebook…', id => parkings.propose(id, 'notebook'));
  addKernelCommand(Command.resume, 'Resume This Notebook', id => parkings.move(id, 'notebook', 'resume'));

  let wasTracked = false;
  notebooks.changed.connect(() => {
    if (wasTracked !== isTracked()) {
      wasTracked = isTracked();
      commands.notifyCommandChanged(Command.refresh);
      commands.notifyCommandChanged(Command.untrack);
    }
  });
}
