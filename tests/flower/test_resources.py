import os
import subprocess
import sys

import pytest

from scope_flwr.config import resolve
from scope_flwr.errors import ScopeError
from scope_flwr.flower.environment import private_environment
from scope_flwr.simulation.resources import Machine, Shares, share, share_study, usable_cpus

GB = 2**30


@pytest.mark.parametrize(
    ("changes", "clients", "machines", "expected"),
    [
        ({}, 3, [Machine(2, 0, 24 * GB)], Shares(1, 2, 0)),
        ({}, 3, [Machine(4, 0, 24 * GB)], Shares(3, 1, 0)),
        ({}, 100, [Machine(2, 0, 24 * GB)], Shares(2, 1, 0)),
        ({}, 100, [Machine(16, 0, 8 * GB)], Shares(2, 8, 0)),
        ({}, 3, [Machine(16, 1, 99 * GB)], Shares(1, 16, 1)),
        ({}, 3, [Machine(16, 2, 99 * GB)], Shares(2, 8, 1)),
        ({}, 3, [Machine(16, 8, 99 * GB)], Shares(3, 5, 1)),
        ({"parallel_clients": 3}, 3, [Machine(16, 1, 99 * GB)], Shares(3, 5, 0.333)),
        ({"parallel_clients": 9}, 3, [Machine(2, 2, 99 * GB)], Shares(3, 1, 0.5)),
        ({"device": "cpu"}, 4, [Machine(4, 1, 99 * GB)], Shares(4, 1, 0)),
        ({}, 4, [Machine(2, 0, 9 * GB), Machine(8, 2, 99 * GB)], Shares(2, 4, 1)),
    ],
)
def test_shares(changes, clients, machines, expected):
    assert share(resolve(changes), clients, machines) == expected


@pytest.mark.parametrize(
    ("changes", "clients", "runs", "machines", "expected"),
    [
        ({}, 3, 4, [Machine(2, 0, 24 * GB)], Shares(2, 1, 0, whole_runs=True)),
        ({}, 3, 4, [Machine(1, 0, 24 * GB)], Shares(1, 1, 0, whole_runs=True)),
        ({}, 3, 12, [Machine(16, 4, 99 * GB)], Shares(4, 4, 1, whole_runs=True)),
        ({}, 3, 12, [Machine(8, 1, 99 * GB)] * 6, Shares(6, 8, 1, whole_runs=True)),
        # A lone worker's threads would sleep between operations if it held the server too.
        ({}, 3, 1, [Machine(2, 0, 24 * GB)], Shares(1, 2, 0)),
        ({}, 3, 1, [Machine(8, 1, 24 * GB)], Shares(1, 8, 1, whole_runs=True)),
        # Two runs would leave six of the GPUs idle, and their clients do not.
        ({}, 100, 2, [Machine(64, 8, 999 * GB)], Shares(8, 8, 1)),
        ({"parallel_clients": 2}, 3, 4, [Machine(2, 0, 24 * GB)], Shares(2, 1, 0)),
        ({"quorum": 0.5}, 3, 4, [Machine(2, 0, 24 * GB)], Shares(1, 2, 0)),
        ({"server_device": "cpu"}, 3, 4, [Machine(8, 1, 24 * GB)], Shares(1, 8, 1)),
    ],
)
def test_a_study_gives_the_workers_runs_or_clients(changes, clients, runs, machines, expected):
    assert share_study(resolve(changes), clients, runs, machines) == expected


def test_asking_for_a_gpu_where_there_is_none():
    with pytest.raises(ScopeError, match="no CUDA GPU"):
        share(resolve({"device": "cuda"}), 3, [Machine(2, 0, GB)])


def test_slurms_allotment_is_respected(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert usable_cpus() == 1


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_affinity_is_respected():
    code = """import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from scope_flwr.simulation.resources import usable_cpus; print(usable_cpus())"""
    assert subprocess.check_output([sys.executable, "-c", code]) == b"1\n"


def test_flower_gets_another_home_but_the_users_model_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/user")
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "1")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    environment = private_environment(tmp_path)
    assert environment["XDG_CACHE_HOME"] == "/home/user/.cache"
    assert environment["FLWR_TELEMETRY_ENABLED"] == "0"
    assert environment["HOME"] == str(tmp_path / "home")
    assert (tmp_path / "home" / "ray_bootstrap_config.yaml").is_file()
