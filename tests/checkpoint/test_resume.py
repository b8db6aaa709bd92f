"""A run that is cut off, or spread over processes and machines, ends with the same files."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

import numpy as np
import pytest

from davsim import DavsimError, InputError, open_executor, spread
from davsim import _executor as executors
from davsim_ops.checkpoint import checkpoint, read_manifest
from support.checkpoints import files_of, layers, save, save_sharded
from support.cli import davsim, error_of
from support.dump_files import tcg, write_call

WEIGHTS = 300
CHOICES = {"flow": "tcg", "layout": "nz", "save_tensors": True}
FLAGS = ("--flow", "tcg", "--layout", "nz", "--save-tensors")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_sharded(folder, [layers(WEIGHTS // 2, first=first) for first in (0, WEIGHTS // 2)])
    return folder


@pytest.fixture(scope="module")
def undisturbed(model, tmp_path_factory):
    return files_of(checkpoint(model, tmp_path_factory.mktemp("out"), **CHOICES).manifest.parent)


@pytest.fixture
def shards(tmp_path):
    return save_sharded(tmp_path / "small", [layers(2), layers(2, first=2)])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def saved(out):
    return {path: path.stat().st_mtime_ns for path in out.glob("tensors/*.safetensors")}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def interrupt(model, out, after, **choices):
    def progress(results, _):
        for _ in range(after):
            yield next(results)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        checkpoint(model, out, progress=progress, **choices)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize(("jobs", "sent"), [(1, "SIGKILL"), (2, "SIGKILL"), (2, "SIGINT")])
def test_a_killed_run_redoes_only_the_rest(model, undisturbed, out, jobs, sent):
    args = ["checkpoint", model, "-o", out, "--jobs", str(jobs), *FLAGS]
    with subprocess.Popen([sys.executable, "-m", "davsim", *args], stderr=subprocess.PIPE) as run:
        wait_until(lambda: len(saved(out)) >= 10)
        run.send_signal(getattr(signal, sent))
        errors = run.communicate(timeout=60)[1]  # This waits for the workers, which share the pipe.
    before = saved(out)
    assert b"Traceback" not in errors and not (out / "manifest.jsonl").exists()
    result = checkpoint(model, out, **CHOICES)
    assert len(before) - jobs <= result.resumed <= len(before)
    assert before.items() <= saved(out).items()
    assert files_of(out) == undisturbed


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_workers_hold_off_ctrl_c_from_their_start():
    blocked_signals = partial(signal.pthread_sigmask, signal.SIG_BLOCK, ())
    with open_executor(2) as pool:
        assert signal.SIGINT in pool.submit(blocked_signals).result()
        assert signal.SIGINT not in blocked_signals()


def test_finished_work_that_no_longer_stands_is_redone(shards, out, tmp_path):
    model = shards[0].parent
    interrupt(model, out, 4, **CHOICES)
    next(out.glob("tensors/layers.0.*")).write_bytes(b"cut")
    shards[1].write_bytes(shards[1].read_bytes()[:-1] + b"\x70")
    assert checkpoint(model, out, **CHOICES).resumed == 1
    checkpoint(model, tmp_path / "fresh", **CHOICES)
    assert files_of(out) == files_of(tmp_path / "fresh")


@pytest.mark.parametrize(
    "other", [{"layout": "nd"}, {"tp": 2}, {"scale_dtype": "fp16"}, {"save_tensors": False}]
)
def test_other_choices_reuse_nothing(shards, out, tmp_path, other):
    interrupt(shards[0].parent, out, 3, **CHOICES)
    for folder in (out, tmp_path / "fresh"):
        assert checkpoint(shards[0].parent, folder, **CHOICES | other).resumed == 0
    assert files_of(out) == files_of(tmp_path / "fresh")


def test_a_repaired_shard_is_all_that_is_redone(shards, out, tmp_path):
    model, whole = shards[0].parent, shards[1].read_bytes()
    checkpoint(model, tmp_path / "fresh", **CHOICES)
    shards[1].write_bytes(whole[:-9])
    ran = davsim("checkpoint", model, "-o", out, *FLAGS)
    assert ran.status == 2 and shards[1].name in ran.out and len(saved(out)) == 2
    shards[1].write_bytes(whole)
    assert "4 weights (2 by an earlier run)" in davsim("checkpoint", model, "-o", out, *FLAGS).out
    assert files_of(out) == files_of(tmp_path / "fresh")


def test_a_shard_that_goes_during_the_run_is_named(shards, out):
    def progress(results, _):
        shards[0].unlink()
        return results

    result = checkpoint(shards[0].parent, out, progress=progress)
    assert [bool(weight.sha256) for weight in result.weights] == [False, False, True, True]
    assert result.exit_status == 2 and shards[0].name in result.weights[0].error
    assert str(shards[0].parent) not in result.manifest.read_text()


def test_a_saved_tensor_that_was_damaged_meanwhile_is_made_again(shards, out, tmp_path):
    interrupt(shards[0].parent, out, 4, **CHOICES)
    path = min(saved(out))
    path.write_bytes(path.read_bytes()[:-100] + bytes(100))
    assert checkpoint(shards[0].parent, out, **CHOICES).resumed == 3
    checkpoint(shards[0].parent, tmp_path / "fresh", **CHOICES)
    assert files_of(out) == files_of(tmp_path / "fresh")


@pytest.mark.parametrize("after", [0, 4])
def test_a_source_that_is_replaced_during_the_run_is_named(shards, out, tmp_path, after):
    def progress(results, _):
        yield from islice(results, after)
        save(tmp_path / "new", {"a.bias": np.ones(3, np.float32)} | layers(2)).replace(shards[0])
        yield from results

    result = checkpoint(shards[0].parent, out, progress=progress)
    assert result.exit_status == 2 and "changed during the run" in result.damaged[shards[0].name]
    assert [bool(weight.sha256) for weight in result.weights] == [bool(after)] * 2 + [True] * 2
    assert read_manifest(out).damaged == (shards[0].name,)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX locks")
def test_a_second_run_into_one_folder_is_refused(shards, out, tmp_path):
    def progress(results, _):
        assert "another run" in error_of("checkpoint", shards[0].parent, "-o", out, "--tp", 2)
        return results

    checkpoint(shards[0].parent, out, progress=progress, **CHOICES)
    checkpoint(shards[0].parent, tmp_path / "fresh", **CHOICES)
    assert files_of(out) == files_of(tmp_path / "fresh")


def test_a_rerun_that_fails_keeps_the_earlier_output_or_says_so(shards, out, tmp_path):
    model, other = shards[0].parent, CHOICES | {"tp": 2}
    checkpoint(model, out, **CHOICES)
    before = files_of(out)
    interrupt(model, out, 4, **other)
    assert before.items() <= files_of(out).items()
    assert checkpoint(model, out, **other).resumed == 4
    checkpoint(model, tmp_path / "fresh", **other)
    assert files_of(out) == files_of(tmp_path / "fresh")
    interrupt(model, out, 4, **CHOICES)
    checkpoint(model, out, **other)  # What the cut run had made must not take the place of these.
    assert files_of(out) == files_of(tmp_path / "fresh")
    shards[1].write_bytes(b"")
    assert "the earlier manifest is gone" in davsim("checkpoint", model, "-o", out).out


def test_progress_shows_throughput_on_a_terminal(monkeypatch, capsys):
    from davsim.cli import byte_progress

    def slowly():
        time.sleep(1.1)  # The bar stays hidden for the first second.
        yield "only"

    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert list(byte_progress(slowly(), [50_000_000])) == ["only"]
    assert "MB/s" in capsys.readouterr().err


def test_spread_keeps_the_order_and_holds_few_tasks(monkeypatch):
    monkeypatch.setattr(executors, "_TASKS_IN_FLIGHT", 4)
    items = iter(range(-100, 0))
    with ThreadPoolExecutor(2) as pool:
        results = spread(pool, abs, items)
        assert next(results) == 100
        assert next(items) == -96
        assert list(results) == [99, 98, 97, *range(95, 0, -1)]


def test_a_local_worker_that_dies_is_one_clear_error():
    with (
        pytest.raises(DavsimError, match=r"fewer --jobs.*became shorter"),
        open_executor(2) as executor,
    ):
        list(spread(executor, os._exit, [1]))


def test_flags_that_name_no_executor(model, out, monkeypatch):
    assert "--jobs" in error_of("checkpoint", model, "-o", out, "--jobs", 0)
    assert "give one" in error_of("verify", model, "--jobs", 2, "--scheduler", "x")
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(InputError, match=r"davsim\[dask\]"), open_executor(scheduler="x"):
        pass


def start_cluster(workers):
    distributed = pytest.importorskip("distributed", reason="the dask extra is not installed")
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
    )


@pytest.fixture(scope="module")
def cluster():
    dask = pytest.importorskip("dask", reason="the dask extra is not installed")
    # The scheduler would otherwise wait half a minute for a killed worker's results.
    patience = {"distributed.comm.timeouts.connect": "3s"}
    with dask.config.set(patience), start_cluster(2) as running:
        yield running


def test_a_cluster_that_goes_away_is_one_clear_error():
    with (
        start_cluster(0) as idle,
        pytest.raises(DavsimError, match="cluster is gone"),
        open_executor(scheduler=idle.scheduler_address) as executor,
    ):
        waiting = executor.submit(abs, -1)
        idle.close()
        waiting.result(timeout=60)


def test_a_cluster_without_workers_is_reported(shards, out, monkeypatch):
    monkeypatch.setattr(executors, "_NO_WORKER_SECONDS", 0)
    with start_cluster(0) as idle:
        ran = davsim("checkpoint", shards[0], "-o", out, "--scheduler", idle.scheduler_address)
    assert ran.status == 2 and "no workers; waiting" in ran.err and "no workers; start" in ran.err


@pytest.mark.parametrize("how", ["jobs", "scheduler"])
def test_verify_gives_the_same_verdicts_anywhere(tmp_path, request, how):
    inputs, outputs = tcg(72, 40)
    for n in range(4):
        write_call(tmp_path, inputs, outputs if n else tcg(72, 40, seed=9)[1], n=n)
    where = 2 if how == "jobs" else request.getfixturevalue("cluster").scheduler_address
    alone = davsim("verify", tmp_path, "--json", "--jobs", 1)
    assert [call["verdict"] for call in alone.objects] == ["mismatch", *["match"] * 3]
    assert davsim("verify", tmp_path, "--json", f"--{how}", where)[:2] == alone[:2]


def test_a_cluster_that_loses_a_worker_gives_the_same_files(cluster, model, undisturbed, out):
    victim = cluster.workers[0].pid

    def kill_midway():
        wait_until(lambda: len(saved(out)) >= 20)
        os.kill(victim, signal.SIGKILL)
        return len(saved(out))

    with ThreadPoolExecutor(1) as pool:
        killing = pool.submit(kill_midway)
        where = ("--scheduler", cluster.scheduler_address)
        assert davsim("checkpoint", model, "-o", out, *FLAGS, *where).status == 0
    assert killing.result() < WEIGHTS
    assert files_of(out) == undisturbed
