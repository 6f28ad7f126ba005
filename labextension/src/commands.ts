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

/** The command palette gives the focus back to the notebook just after it has run a command. */
function paletteClosed(): Promise<void> {
  return new Promise(resolve => setTimeout(resolve));
}

export function addCommands(
  { commands }: JupyterFrontEnd,
  { notebooks, reclaims, parkings }: Models,
  show: (section?: 'notebook') => void,
): void {
  const isTracked = () => notebooks.active?.isOn === true;

  commands.addCommand(Command.show, { label: 'GPU Memory', execute: () => paletteClosed().then(() => show()) });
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
      execute: async () => {
        const kernelId = notebooks.activeKernelId;
        await paletteClosed();
        if (kernelId !== null) {
          show('notebook');
          void run(kernelId);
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
