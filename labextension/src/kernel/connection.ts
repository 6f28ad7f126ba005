import type { Kernel } from '@jupyterlab/services';

import type { Notebooks } from './notebooks';

/** Connects to any running kernel for as long as a task takes. */
export class Connector {
  constructor(
    private readonly kernels: Kernel.IManager,
    private readonly notebooks: Notebooks,
  ) {}

  async run<Result>(id: string, task: (kernel: Kernel.IKernelConnection) => Promise<Result>): Promise<Result> {
    // Only a notebook's own connection hears of a restart, which must end the wait.
    const open = this.notebooks.using(id)[0]?.kernel;
    if (open) {
      return task(open);
    }
    const model = await this.kernels.findById(id);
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
