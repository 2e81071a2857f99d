"""A worker process that runs one call at a time, under limits on CPU time and memory.

Compilation is pure Python, so in a thread it would hold the GIL against every open stream and could not be
cancelled. Workers come from a fork server that has done the imports, so starting one takes milliseconds.
"""

import asyncio
import gc
import multiprocessing
import os
import pickle
import resource
import signal
import socket
from contextlib import suppress
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Self

from grammar_engine import GrammarError
from server import limits
from server.child_process import encode_frame, encode_message, exit_on_parent_death, iter_messages, read_frame
from server.errors import RequestError, ServiceError

_PRELOADED_MODULES = [__name__, "server.preloaded"]
# Gets a tenth of a core that it shares with the engine. With a quarter, forward passes are 1.5 times slower.
_LOW_PRIORITY_NICENESS = 10


class CompileWorker:
    """The event loop's handle on one worker process."""

    def __init__(
        self, process: BaseProcess, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._process = process
        self._reader = reader
        self._writer = writer

    @classmethod
    async def start(cls) -> Self:
        process, parent_socket = await asyncio.to_thread(_fork_worker)
        return cls(process, *await asyncio.open_connection(sock=parent_socket))

    @property
    def is_alive(self) -> bool:
        return not self._reader.at_eof()

    def submit_call(self, call: bytes, param: str, checkpoints: list[float], time_limit: float) -> None:
        """`call` is a pickled `(function, arguments)`. `checkpoints` and `time_limit` are CPU seconds."""
        self._param, self._time_limit = param, time_limit
        self._writer.write(encode_message((call, param, checkpoints, time_limit, limits.MAX_COMPILE_BYTES)))

    async def read_report(self) -> bytes:
        """Returns b"" at each checkpoint, and finally the pickled result or `RequestError`."""
        try:
            return await read_frame(self._reader)
        except (EOFError, ConnectionError) as error:
            await asyncio.to_thread(self._process.join)
            if self._process.exitcode != -signal.SIGPROF:
                raise ServiceError(f"The process that was compiling `{self._param}` exited.") from error
            return _pickle_limit_error(self._param, f"took more than {self._time_limit} s")

    def lower_priority(self) -> None:
        """Irreversible, because raising the priority requires privileges."""
        assert self._process.pid
        niceness = os.getpriority(os.PRIO_PROCESS, 0) + _LOW_PRIORITY_NICENESS
        with suppress(ProcessLookupError):
            os.setpriority(os.PRIO_PROCESS, self._process.pid, niceness)

    def kill(self) -> None:
        self._process.kill()
        self._writer.close()


def _pickle_limit_error(param: str, exceeded_limit: str) -> bytes:
    return pickle.dumps(RequestError(f"`{param}` {exceeded_limit} to compile.", param, "grammar_too_complex"))


def _fork_worker() -> tuple[BaseProcess, socket.socket]:
    # Otherwise the fork server searches the working directory first, and may import a user's `server.py`.
    os.environ.setdefault("PYTHONSAFEPATH", "1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED_MODULES)
    # Ctrl-C signals the process group. The fork server and its workers inherit this thread's signal mask, so
    # SIGINT is blocked from their first instruction. Starting the resource tracker would reset the mask.
    resource_tracker.ensure_running()
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    parent_socket, child_socket = socket.socketpair()
    try:
        process = context.Process(target=_run_worker_loop, args=(child_socket,), daemon=True)
        process.start()
    finally:
        child_socket.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    return process, parent_socket


def _run_worker_loop(connection: socket.socket) -> None:
    gc.freeze()  # otherwise a garbage collection copies every page that the fork server shares
    gc.set_threshold(20_000)  # with the default, a large compile spends half of its time in the collector
    exit_on_parent_death()
    baseline_bytes = _read_address_space_bytes()
    with suppress(ConnectionError):
        for call, param, checkpoints, time_limit, memory_limit in iter_messages(connection.makefile("rb")):
            if baseline_bytes:
                _limit_address_space(baseline_bytes + memory_limit)
            _schedule_checkpoints(connection, checkpoints)
            # SIGPROF terminates the worker. The timer counts CPU time, so load causes no rejection.
            signal.setitimer(signal.ITIMER_PROF, time_limit)
            pickled_result = _execute_call(call, param, memory_limit)
            _schedule_checkpoints(connection, [])
            signal.setitimer(signal.ITIMER_PROF, 0)
            connection.sendall(encode_frame(pickled_result))


def _execute_call(call: bytes, param: str, memory_limit: int) -> bytes:
    try:
        function, arguments = pickle.loads(call)
        return pickle.dumps(function(*arguments), pickle.HIGHEST_PROTOCOL)
    except RequestError as error:
        return pickle.dumps(error)
    except GrammarError as error:
        return pickle.dumps(RequestError(f"Invalid `{param}`: {error}", param, "invalid_grammar"))
    except MemoryError:
        pass  # the traceback references the memory until this block exits
    return _pickle_limit_error(param, f"needs more than {memory_limit >> 20} MiB of memory")


def _schedule_checkpoints(connection: socket.socket, checkpoints: list[float], elapsed: float = 0) -> None:
    """Sends an empty frame when the call's CPU time reaches each of `checkpoints`."""

    def report_checkpoint(*_: object) -> None:
        if checkpoints:
            connection.sendall(encode_frame(b""))
            _schedule_checkpoints(connection, checkpoints[1:], checkpoints[0])

    signal.signal(signal.SIGVTALRM, report_checkpoint)
    signal.setitimer(signal.ITIMER_VIRTUAL, checkpoints[0] - elapsed if checkpoints else 0)


def _read_address_space_bytes() -> int | None:
    """Returns None except on Linux, the only system that enforces `RLIMIT_AS`."""
    statm_path = Path("/proc/self/statm")
    return int(statm_path.read_text().split()[0]) * resource.getpagesize() if statm_path.exists() else None


def _limit_address_space(max_bytes: int) -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    if hard_limit == resource.RLIM_INFINITY or max_bytes < hard_limit:
        resource.setrlimit(resource.RLIMIT_AS, (max_bytes, hard_limit))
