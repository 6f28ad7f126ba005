import { type Kernel, KernelMessage } from '@jupyterlab/services';

import { type Answers, CHANNEL, PROTOCOL } from './records';

const QUEUED_AFTER_MS = 700;
const ATTEMPTS = 5;
const NOT_PYTHON = 'This is not an IPython kernel, so gpumagic cannot look inside it. Its total still shows above.';

// Nothing may be raised, since IPython would keep it as the last traceback.
const PROGRAM = `
import importlib.util, json, IPython.display
try:
    shell, (count, *request) = IPython.get_ipython(), json.loads(request)
    if count not in (None, shell.execution_count):
        reply = {"count": shell.execution_count}
    elif importlib.util.find_spec("gpumagic") is None:
        reply = {"error": "This kernel's environment does not have gpumagic. Install it there, then try again."}
    else:
        from gpumagic._ipython.panel import answer
        reply = answer(shell, *request)
except KeyboardInterrupt:
    reply = {"error": "The kernel was interrupted."}
except Exception as error:
    reply = {"error": f"The kernel could not answer: {type(error).__name__}: {error}"}
reply = IPython.display.JSON(reply)
`;

/** The execution count at which the kernel may act, or null for any. */
type Count = number | null;

interface Options {
  arguments?: object;
  /** Hears when the request is waiting behind a cell, and when no longer. */
  onQueued?: (queued: boolean) => void;
}

interface Reply {
  value?: unknown;
  error?: string;
  count?: number;
}

interface Evaluated {
  data?: { 'application/json'?: Reply };
}

/** Runs the program in a scope of its own, so that it binds none of the user's names. */
function expressionFor(request: unknown[]): string {
  // A JSON string is a Python string too.
  const scope = `{"request": ${JSON.stringify(JSON.stringify(request))}}`;
  return `(lambda scope: __import__("builtins").exec(${JSON.stringify(PROGRAM)}, scope) or scope.pop("reply"))(${scope})`;
}

async function evaluate(kernel: Kernel.IKernelConnection, expression: string, onQueued: Options['onQueued']) {
  const future = kernel.requestExecute({
    code: '',
    silent: true,
    store_history: false,
    stop_on_error: false,
    allow_stdin: false,
    user_expressions: { reply: expression },
  });
  const timer = setTimeout(() => onQueued?.(true), QUEUED_AFTER_MS);
  future.onIOPub = message => {
    if (KernelMessage.isStatusMsg(message)) {
      clearTimeout(timer);
      onQueued?.(false);
    }
  };
  try {
    return (await future.done).content;
  } catch {
    throw new Error('The kernel stopped before it answered.');
  } finally {
    clearTimeout(timer);
  }
}

async function send(kernel: Kernel.IKernelConnection, action: string, options: Options, count: Count): Promise<Reply> {
  const language = (await kernel.spec)?.language ?? (await kernel.info).language_info.name;
  if (!language.toLowerCase().startsWith('python')) {
    throw new Error(NOT_PYTHON);
  }
  const expression = expressionFor([count, PROTOCOL, action, options.arguments ?? {}]);
  for (let attempt = 0; attempt < ATTEMPTS; attempt++) {
    const content = await evaluate(kernel, expression, options.onQueued);
    // Otherwise a failing cell has aborted all that was queued behind it.
    if (content.status === 'ok') {
      const evaluated = content.user_expressions as { reply?: Evaluated } | undefined;
      const reply = evaluated?.reply?.data?.['application/json'];
      if (!reply || reply.error !== undefined) {
        throw new Error(reply?.error ?? NOT_PYTHON);
      }
      return reply;
    }
  }
  throw new Error('The kernel did not run the request. Try again.');
}

/**
 * Asks through the kernel's ordinary queue, so that nothing happens in the middle of a cell.
 * An error's message is fit to show.
 */
export async function ask<Action extends keyof Answers>(
  kernel: Kernel.IKernelConnection,
  action: Action,
  options: Options = {},
): Promise<Answers[Action]> {
  return (await send(kernel, action, options, null)).value as Answers[Action];
}

/**
 * Like `ask`, but can be cancelled, though no request can be taken out of a kernel's queue. The kernel acts only if the
 * request names its execution count, and otherwise replies with that. So one that has waited for a cell does nothing.
 */
export async function askWhenFree<Action extends keyof Answers>(
  kernel: Kernel.IKernelConnection,
  action: Action,
  options: Options,
  isWanted: () => boolean,
): Promise<Answers[Action]> {
  let reply: Reply = { count: -1 };
  while (reply.count !== undefined) {
    if (!isWanted()) {
      throw new Error('Cancelled.');
    }
    reply = await send(kernel, action, options, reply.count);
  }
  return reply.value as Answers[Action];
}

/** Runs no code, since every kernel is asked this, and some start a cluster at their first execution. */
export async function readTracking(kernel: Kernel.IKernelConnection): Promise<{ isOn: boolean; process: string }> {
  const { content, header } = await kernel.requestCommInfo({ target_name: CHANNEL });
  return { isOn: content.status === 'ok' && CHANNEL in content.comms, process: header.session };
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
