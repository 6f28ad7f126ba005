"""Starts kernels by forking a process that has done their slow imports and nothing else.

Each test still has kernels of its own, so nothing has to be reset between tests.
"""

import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import time

# A process reads these only as it starts.
FIXED_AT_START = ("PYTHONPATH", "LD_LIBRARY_PATH")


class Template:
    def __init__(self, imports, environment):
        command = [sys.executable, "-m", __name__, *imports]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, env=environment, text=True, start_new_session=True, **pipes)

    def close(self):
        self._process.communicate()

    def ask(self, **request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        assert answer, "the template has ended; see the captured stderr"
        return json.loads(answer)

    def start(self, command, cwd, env):
        """Runs `python -m module ...` in a session of its own."""
        assert command[:2] == [sys.executable, "-m"], command
        return Forked(self, self.ask(arguments=command[2:], cwd=str(cwd), environment=env))


class Forked:
    """As much of a `Popen` as the tests and jupyter_client use."""

    stdin = stdout = stderr = returncode = None

    def __init__(self, template, pid):
        self._template = template
        self.pid = pid

    def poll(self):
        if self.returncode is None:
            self.returncode = self._template.ask(poll=self.pid)
        return self.returncode

    def wait(self, timeout=float("inf")):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(f"PID {self.pid}", timeout)
            time.sleep(0.01)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _serve(imports):
    """Answers requests to fork and to poll. It returns only in a child, with the request that it was forked for."""
    # A kernel ends with the process that this names, which ipykernel reads as it is imported.
    os.environ["JPY_PARENT_PID"] = str(os.getpid())
    with os.fdopen(os.dup(0)) as requests, os.fdopen(os.dup(1), "w", buffering=1) as answers:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        for name in imports:
            importlib.import_module(name)
        for request in map(json.loads, requests):
            if "poll" in request:
                has_ended, status = os.waitpid(request["poll"], os.WNOHANG)
                print(json.dumps(os.waitstatus_to_exitcode(status) if has_ended else None), file=answers)
            elif not os.fork():
                # The child answers, so that its process group exists by the time that anyone signals it.
                os.setsid()
                print(os.getpid(), file=answers)
                return request
    sys.exit()


def _become(arguments, cwd, environment):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = arguments
    sys.path[0] = cwd
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _become(**_serve(sys.argv[1:]))
