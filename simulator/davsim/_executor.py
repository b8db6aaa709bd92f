"""Where a job's work runs: any `concurrent.futures` executor. davsim schedules nothing itself."""

import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import (
    BrokenExecutor,
    CancelledError,
    Executor,
    Future,
    InvalidStateError,
    ThreadPoolExecutor,
)
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib import import_module
from threading import Thread
from typing import Any, TypeVar

from davsim.model import DavsimError, InputError, thread_count

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

MAX_JOBS = 1024
_TASKS_IN_FLIGHT = 2 * MAX_JOBS
_CONNECT_SECONDS, _WATCH_SECONDS = 10, 0.2
_NO_WORKER_SECONDS = 30
"""How long tasks wait on a cluster that has no worker. An adaptive one starts some meanwhile."""


def open_executor(
    jobs: int | None = None, scheduler: str | None = None
) -> AbstractContextManager[Executor]:
    """`jobs` local processes, or the Dask cluster whose scheduler has this address.

    With neither it is a thread for each core, which costs nothing to start.
    """
    if jobs is not None and scheduler is not None:
        raise InputError("--jobs is for this machine and --scheduler for a cluster: give one")
    if jobs is not None and not 1 <= jobs <= MAX_JOBS:
        raise InputError(f"--jobs is 1 to {MAX_JOBS}, not {jobs}")
    return _local(jobs) if scheduler is None else _cluster(scheduler)


def spread(
    executor: Executor | None, work: Callable[[_Item], _Result], items: Iterable[_Item]
) -> Generator[_Result, None, None]:
    """`work` on each item, in order. Unlike `Executor.map`, it holds only so many tasks at once."""
    if executor is None:
        yield from map(work, items)
        return
    pending: deque[Future[_Result]] = deque()
    try:
        for item in items:
            pending.append(executor.submit(work, item))
            if len(pending) == _TASKS_IN_FLIGHT:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


@contextmanager
def _local(jobs: int | None) -> Iterator[Executor]:
    pool = _processes(jobs) if jobs and jobs > 1 else ThreadPoolExecutor(jobs or thread_count())
    try:
        yield pool
    except BrokenExecutor:
        raise DavsimError(
            "a worker process was killed: if memory ran out, run again with fewer --jobs; if an "
            "input file became shorter while it was in use, run again when nothing writes to it"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _processes(jobs: int) -> Executor:
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    class Pool(ProcessPoolExecutor):
        def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
            # This starts the workers. With the mask they leave Ctrl-C to us from their first line.
            before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
            try:
                return super().submit(fn, *args, **kwargs)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, before)

    pool = Pool if os.name == "posix" else ProcessPoolExecutor
    threads = max(1, thread_count() // jobs)
    return pool(jobs, get_context("spawn"), _start_worker, (threads,))


def _start_worker(threads: int) -> None:
    """A worker keeps to its share of the cores, leaves Ctrl-C to its parent, and dies with it."""
    from multiprocessing import parent_process

    def follow_parent() -> None:
        parent = parent_process()
        if parent:
            parent.join()
            os._exit(1)

    os.environ["DAVSIM_THREADS"] = str(threads)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=follow_parent, daemon=True).start()


@contextmanager
def _cluster(address: str) -> Iterator[Executor]:
    if not address.strip():  # Dask would start a cluster of its own.
        raise InputError("--scheduler needs an address, such as tcp://127.0.0.1:8786")
    try:
        dask = import_module("distributed")
    except ImportError:
        raise InputError("--scheduler needs Dask: pip install 'davsim[dask]'") from None
    try:
        client = dask.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"--scheduler {address}: cannot connect: {error}") from None
    try:
        yield _Watched(client, address)
    except dask.KilledWorker:
        raise DavsimError(
            f"--scheduler {address}: one task killed several workers; give them more memory"
        ) from None
    except Exception as error:
        if client.status == "running" and not isinstance(error, CancelledError):
            raise
        raise DavsimError(f"--scheduler {address}: the cluster is gone; run again") from None
    finally:
        with suppress(RuntimeError, OSError):  # From a client that is still trying to reconnect.
            client.close()


class _Watched(Executor):
    """Dask's executor. Unwatched, its futures may never end if the scheduler goes away."""

    def __init__(self, client: Any, address: str) -> None:
        self.client, self.address = client, address
        self.executor: Executor = client.get_executor(pure=False)  # Tasks read files.
        self.waiting: set[Future[Any]] = set()
        self.failure: DavsimError | None = None
        Thread(target=self._watch, daemon=True).start()
        Thread(target=self._watch_workers, daemon=True).start()

    def submit(self, fn: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> Future[_Result]:
        future = self.executor.submit(fn, *args, **kwargs)
        self.waiting.add(future)
        future.add_done_callback(self.waiting.discard)
        if self.client.status != "running":
            raise CancelledError
        if self.failure:
            raise self.failure
        return future

    def _watch(self) -> None:
        while self.client.status == "running":
            time.sleep(_WATCH_SECONDS)
        self._fail(CancelledError())

    def _watch_workers(self) -> None:
        """Say so when tasks wait and there is no worker, and give up if none comes."""
        address, since = self.address, None
        while self.client.status == "running" and self.failure is None:
            time.sleep(_WATCH_SECONDS)
            try:
                is_stuck = bool(self.waiting) and not self.client.nthreads()
            except Exception:  # The scheduler is gone, which `_watch` reports.
                return
            if not is_stuck:
                since = None
            elif since is None:
                since = time.monotonic()
                waits = f"waiting up to {_NO_WORKER_SECONDS} s for one"
                sys.stderr.write(f"davsim: the cluster at {address} has no workers; {waits}\n")
            elif time.monotonic() - since > _NO_WORKER_SECONDS:
                self.failure = DavsimError(
                    f"--scheduler {address}: the cluster has no workers; start one with "
                    f"`dask worker`, and run again"
                )
                self._fail(self.failure)

    def _fail(self, error: BaseException) -> None:
        for future in self.waiting.copy():
            with suppress(InvalidStateError):
                future.set_exception(error)
