import { ILayoutRestorer, type JupyterFrontEnd, type JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette } from '@jupyterlab/apputils';
import { PageConfig } from '@jupyterlab/coreutils';
import { INotebookTracker } from '@jupyterlab/notebook';
import { ISettingRegistry } from '@jupyterlab/settingregistry';
import { IStatusBar } from '@jupyterlab/statusbar';

import { Actions } from './actions';
import { addCommands, Command } from './commands';
import { Connector } from './kernel/connection';
import { Notebooks } from './kernel/notebooks';
import { Offloads } from './kernel/offloads';
import { Parkings } from './kernel/parkings';
import { Reclaims } from './kernel/reclaims';
import { GpuPanel } from './panel';
import { Monitor } from './server/monitor';
import type { Settings } from './settings';
import { addStatusItem } from './statusBar';

const PLUGIN_ID = 'gpumagic:panel';
const DEMO_KEY = 'gpumagic:demo';

async function activate(
  app: JupyterFrontEnd,
  registry: ISettingRegistry,
  tracker: INotebookTracker | null,
  restorer: ILayoutRestorer | null,
  palette: ICommandPalette | null,
  statusBar: IStatusBar | null,
): Promise<void> {
  const settings = await registry.load(PLUGIN_ID);
  const current = () => settings.composite as unknown as Settings;
  const monitor = new Monitor(app.serviceManager.serverSettings, current());
  settings.changed.connect(() => monitor.configure(current()));

  const notebooks = new Notebooks(tracker);
  const connector = new Connector(app.serviceManager.kernels, notebooks, monitor);
  const reclaims = new Reclaims(connector, notebooks);
  const parkings = new Parkings(connector, notebooks);
  const offloads = new Offloads(connector, notebooks);
  reclaims.freed.connect(() => monitor.refresh());
  parkings.moved.connect(() => monitor.refresh());
  offloads.moved.connect(() => monitor.refresh());
  for (const signal of [notebooks.processChanged, monitor.kernelLeft]) {
    signal.connect((_, kernelId) => {
      reclaims.dismissUnlessAsking(kernelId);
      parkings.dismissUnlessAsking(kernelId);
      offloads.dismissUnlessAsking(kernelId);
    });
  }
  const models = { monitor, notebooks, reclaims, parkings, offloads, actions: new Actions(app, monitor, notebooks) };

  const show = (section?: 'notebook') => {
    // Notebook 7 takes activating a panel that is showing as a wish to close it.
    if (!panel.isVisible) {
      app.shell.activateById(panel.id);
    }
    if (section) {
      panel.expandNotebookSection();
    } else {
      panel.activate();
    }
  };
  addCommands(app, models, show);
  const panel = new GpuPanel(models, app.commands);
  app.shell.add(panel, 'right', { rank: 300, type: 'GPU Memory' });
  restorer?.add(panel, panel.id);

  for (const command of Object.values(Command)) {
    palette?.addItem({ command, category: 'GPU Memory' });
  }
  if (statusBar) {
    addStatusItem(statusBar, models, () => show());
  }
  // Only at the first visit to each demo, after which the user's choices hold.
  const demo = PageConfig.getOption('gpumagicDemo');
  if (demo && localStorage.getItem(DEMO_KEY) !== demo) {
    localStorage.setItem(DEMO_KEY, demo);
    void app.restored.then(() => {
      show();
      notebooks.trackFirst();
    });
  }
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: PLUGIN_ID,
  description: 'Shows what holds GPU memory, and gives it back.',
  autoStart: true,
  requires: [ISettingRegistry],
  optional: [INotebookTracker, ILayoutRestorer, ICommandPalette, IStatusBar],
  activate,
};

export default plugin;
