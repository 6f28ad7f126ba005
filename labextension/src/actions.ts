import type { JupyterFrontEnd } from '@jupyterlab/application';
import { Dialog, showDialog, showErrorMessage } from '@jupyterlab/apputils';

import { formatSize } from './format';
import type { Notebooks } from './kernel/notebooks';
import { messageOf } from './kernel/request';
import { type Holder, parkedSize } from './server/holders';
import type { Monitor } from './server/monitor';

/** What the panel does to the rest of the application. */
export class Actions {
  constructor(
    private readonly app: JupyterFrontEnd,
    private readonly monitor: Monitor,
    private readonly notebooks: Notebooks,
  ) {}

  open(path: string): void {
    void this.app.commands.execute('docmanager:open', { path });
  }

  revealCell(cellId: string | null): void {
    const widgetId = this.notebooks.revealCell(cellId);
    if (widgetId !== null) {
      this.app.shell.activateById(widgetId);
    }
  }

  async shutDown(kernelId: string, { name, size, processes }: Holder): Promise<void> {
    const holds = size === null ? '' : ` It holds ${formatSize(size)} of GPU memory.`;
    const held = parkedSize(processes) === null ? holds : ' It is parked, so this frees only host RAM.';
    const { button } = await showDialog({
      title: 'Shut down kernel?',
      body: `All variables of ${name} will be lost.${held}`,
      buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: 'Shut Down' })],
      defaultButton: 0,
    });
    if (!button.accept) {
      return;
    }
    const { kernels, sessions } = this.app.serviceManager;
    try {
      await sessions.refreshRunning();
      const session = [...sessions.running()].find(one => one.kernel?.id === kernelId);
      await (session ? sessions.shutdown(session.id) : kernels.shutdown(kernelId));
    } catch (error) {
      await showErrorMessage('The kernel could not be shut down', messageOf(error));
    }
    this.monitor.refresh();
  }
}
