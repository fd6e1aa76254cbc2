"""Limits on a process that lies three cgroups deep, in a tree of plain files."""

import os
from types import SimpleNamespace

import proclimits
import psutil
import pytest

from ffm_gpu import FFM, Dataset, OutOfMemoryError, explain
from ffm_gpu.data.budget import Budget
from ffm_gpu.utils import limits
from ffm_gpu.utils.threads import count_threads

MB = 2**20
LEVELS = ("job", "job/step", "job/step/task")


def write_level(folder, version, cpus=None, limit=None, used=0, inactive=0, active=0):
    quota = cpus and int(cpus * 100_000)
    files = {
        "cgroup.controllers": "cpu memory",
        "cpu.max": f"{quota or 'max'} 100000",
        "memory.max": limit or "max",
        "memory.current": used,
        "memory.stat": f"inactive_file {inactive}\nactive_file {active}",
    }
    if version == 1:
        files = {
            "cpu.cfs_quota_us": quota or -1,
            "cpu.cfs_period_us": 100_000,
            "memory.limit_in_bytes": limit or 2**63 - 4096,
            "memory.usage_in_bytes": used,
            "memory.stat": "inactive_file 0\nactive_file 0\n"
            f"total_inactive_file {inactive}\ntotal_active_file {active}",
        }
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in files.items():
        (folder / name).write_text(f"{value}\n")


def forget():
    proclimits.clear_cache()
    limits._get_cpu_limit.cache_clear()
    limits.total_memory.cache_clear()


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def restrict(request, tmp_path, monkeypatch):
    """Sets one level's limits, on a machine with 16 CPUs and 8 of its 16 GB free."""
    version, root = request.param, tmp_path / "cgroup"
    mount = "cgroup cgroup rw,cpu,memory" if version == 1 else "cgroup2 cgroup2 rw"
    for name, text in {
        "_PROC_SELF_CGROUP": f"{'4:cpu,memory' if version == 1 else '0:'}:/{LEVELS[-1]}",
        "_PROC_SELF_MOUNTINFO": f"40 36 0:36 / {root} rw - {mount}",
        "_PROC_MEMINFO": f"MemTotal: {16 * MB} kB",
        "_SYS_CPU_ONLINE": "0-15",
    }.items():
        (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(f"proclimits._cgroup.{name}", tmp_path / name)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    memory = SimpleNamespace(total=16_384 * MB, available=8_192 * MB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    for level in ("", *LEVELS):
        write_level(root / level, version)
    forget()
    yield lambda level, **values: write_level(root / level, version, **values)
    forget()


def test_without_limits_the_machine_counts(restrict):
    assert (count_threads(None), Budget.of().n_bytes) == (16, 8_192 * MB)
    assert limits.free_memory() == 8_192 * MB


@pytest.mark.parametrize("level", LEVELS)
def test_the_tightest_level_counts(restrict, level):
    for other in LEVELS:
        restrict(other, cpus=8, limit=4_000 * MB)
    restrict(level, cpus=2.5, limit=1_000 * MB)
    assert [count_threads(n_jobs) for n_jobs in (None, -1, -2, 7)] == [3, 3, 2, 7]
    assert Budget.of().n_bytes == 500 * MB


def test_a_share_of_one_cpu_gives_one_thread(restrict):
    restrict("job", cpus=0.2)
    assert count_threads(None) == 1


def test_other_tasks_of_the_job_use_up_its_memory(restrict):
    restrict("job", limit=2_000 * MB, used=1_900 * MB)
    restrict("job/step/task", limit=1_000 * MB, used=200 * MB)
    assert limits.free_memory() == 100 * MB


def test_cached_files_leave_their_memory_free(restrict):
    restrict("job", limit=1_000 * MB, used=990 * MB, inactive=100 * MB, active=600 * MB)
    assert limits.free_memory() == 710 * MB


def test_a_limit_promises_no_more_than_the_machine_has_free(restrict):
    restrict("job", limit=12_000 * MB)
    assert limits.free_memory() == 8_192 * MB


def test_work_beyond_the_limit_is_refused(restrict):
    restrict("job/step", limit=100 * MB, used=50 * MB)
    with pytest.raises(OutOfMemoryError, match=r"0\.05 GB free"):
        FFM(10, 10**6, device="cpu")
    with pytest.raises(OutOfMemoryError, match=r"0\.05 GB are free"):
        explain(FFM(200, 5, device="cpu"), Dataset.from_ids([[0]] * 500), by_pair=True)
