import { type Kernel, ServerConnection } from '@jupyterlab/services';

import type { Monitor } from '../server/monitor';
import type { Notebooks } from './notebooks';

/** Connects to any running kernel for as long as a task takes. */
export class Connector {
  constructor(
    private readonly kernels: Kernel.IManager,
    private readonly notebooks: Notebooks,
    private readonly monitor: Monitor,
  ) {}

  /** Whether a request would wait for a connection, and not for the kernel. */
  isCutOff(id: string): boolean {
    return this.monitor.fault === 'unreachable' || this.notebooks.using(id).some(tracking => !tracking.isConnected);
  }

  async run<Result>(id: string, task: (kernel: Kernel.IKernelConnection) => Promise<Result>): Promise<Result> {
    // Only a notebook's own connection hears of a restart, which must end the wait.
    const open = this.notebooks.using(id)[0]?.kernel;
    if (open) {
      return task(open);
    }
    const model = await this.kernels.findById(id).catch((error: unknown) => {
      throw error instanceof ServerConnection.NetworkError ? new Error('There is no connection to Jupyter.') : error;
    });
    if (!model) {
      throw new Error('This kernel is no longer running.');
    }
    const kernel = this.kernels.connectTo({ model, handleComms: false });
    try {
      return await task(kernel);
    } finally {
      kernel.dispose();
    }
  }
}
