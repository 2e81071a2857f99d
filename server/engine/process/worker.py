"""The engine process. `EngineClient` starts it, and exchanges messages over its stdin and stdout."""

import gc
import multiprocessing
import os
import queue
import sys
import threading
import traceback
from typing import TYPE_CHECKING, Any, BinaryIO

from grammar_engine import pause_gc
from server.child_process import encode_message, exit_on_parent_death, iter_messages
from server.engine.host_resources import retain_freed_memory
from server.engine.process.messages import Abort, Submit, Update
from server.engine.protocol import EngineError

if TYPE_CHECKING:
    from server.engine.engine import Engine


def main() -> None:
    # Redirects stdout to stderr, so that output from libraries cannot corrupt the message stream.
    output_pipe = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    commands: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_receive_commands, args=(sys.stdin.buffer, commands), daemon=True).start()
    exit_on_parent_death()
    # numba and tqdm create multiprocessing locks. Under any other start method those are named semaphores,
    # which leak with a warning when this process is killed. No child process uses the default context.
    multiprocessing.set_start_method("fork")

    with pause_gc():  # these imports take seconds, so the threads start first
        from server.engine.startup import start_engine
        from server.kernels.cpu.pinning import pin_threads

        gc.freeze()

    try:
        engine = start_engine(commands.get())
    except Exception as error:
        if not isinstance(error, EngineError):
            traceback.print_exc()
        _send_message(output_pipe, EngineError(str(error) or repr(error)))
        return
    if engine.info.device == "cpu":
        pin_threads()
        retain_freed_memory()
    gc.freeze()  # otherwise each full garbage collection scans torch's and transformers' objects mid-step
    _send_message(output_pipe, engine.info)
    _run_engine_loop(engine, commands, output_pipe)


def _run_engine_loop(
    engine: "Engine", commands: queue.SimpleQueue[Submit | Abort], output_pipe: BinaryIO
) -> None:
    while True:
        _send_message(output_pipe, Update(engine.step(), engine.stats))
        if not engine.busy:
            _handle_command(engine, commands.get())
        for _ in range(commands.qsize()):
            _handle_command(engine, commands.get())


def _handle_command(engine: "Engine", command: Submit | Abort) -> None:
    if isinstance(command, Submit):
        for request in command.requests:
            engine.add(request)
    else:
        for request_id in command.request_ids:
            engine.abort(request_id)


def _send_message(output_pipe: BinaryIO, message: object) -> None:
    output_pipe.write(encode_message(message))
    output_pipe.flush()


def _receive_commands(pipe: BinaryIO, commands: queue.SimpleQueue[Any]) -> None:
    try:
        for command in iter_messages(pipe):
            commands.put(command)
    except Exception:
        traceback.print_exc()
    os._exit(1)


if __name__ == "__main__":
    try:
        main()
    except BrokenPipeError:  # the parent has exited
        pass
    except Exception:
        traceback.print_exc()
    # A normal exit would wait for the lock on standard input, which the receiving thread holds.
    os._exit(1)
