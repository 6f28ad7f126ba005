import type { JupyterFrontEnd } from '@jupyterlab/application';
import { Dialog, showDialog, showErrorMessage } from '@jupyterlab/apputils';
import { ServerConnection } from '@jupyterlab/services';

import { formatList, formatSize, keepUnits } from './format';
import type { Notebooks } from './kernel/notebooks';
import { messageOf } from './kernel/request';
import { type Holder, parkedSize } from './server/holders';
import type { Monitor } from './server/monitor';
import type { KernelStatus } from './server/records';

const GONE =
  'It was renamed, moved or deleted after it was closed. Its kernel still runs: choose it from Kernel › Change Kernel in any notebook, or shut it down.';

/** What the panel does to the rest of the application. */
export class Actions {
  constructor(
    private readonly app: JupyterFrontEnd,
    private readonly monitor: Monitor,
    private readonly notebooks: Notebooks,
  ) {}

  async open(path: string): Promise<void> {
    // Notebook 7 opens every document in a new tab, and disposes of its widget here, even if that is the one on show.
    const widgetId = this.notebooks.widgetOf(path);
    if (widgetId !== null) {
      this.app.shell.activateById(widgetId);
      return;
    }
    try {
      await this.app.commands.execute('docmanager:open', { path });
    } catch (error) {
      const isGone = error instanceof ServerConnection.ResponseError && error.response.status === 404;
      await showErrorMessage(`Cannot open ${path}`, isGone ? GONE : messageOf(error));
    }
  }

  revealCell(cellId: string | null): void {
    const widgetId = this.notebooks.revealCell(cellId);
    if (widgetId !== null) {
      this.app.shell.activateById(widgetId);
    }
  }

  async shutDown(kernel: KernelStatus, { name, size, processes }: Holder): Promise<void> {
    const isBusy =
      kernel.execution_state === 'busy' || this.notebooks.using(kernel.id).some(one => one.events.isInLongCell);
    const running = isBusy ? 'A cell is running, and will be stopped. ' : '';
    const holds = size === null ? '' : ` It holds ${formatSize(size)} of GPU memory.`;
    const held = parkedSize(processes) === null ? holds : ' It is parked, so this frees only host RAM.';
    const { button } = await showDialog({
      title: 'Shut down kernel?',
      body: `${running}All variables of ${formatList(kernel.notebooks) || name} will be lost.${keepUnits(held)}`,
      buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: 'Shut Down' })],
      defaultButton: 0,
    });
    if (!button.accept) {
      return;
    }
    const { kernels, sessions } = this.app.serviceManager;
    try {
      await sessions.refreshRunning();
      const session = [...sessions.running()].find(one => one.kernel?.id === kernel.id);
      await (session ? sessions.shutdown(session.id) : kernels.shutdown(kernel.id));
    } catch (error) {
      await showErrorMessage('The kernel could not be shut down', messageOf(error));
    }
    this.monitor.refresh();
  }
}
