import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch

import fmc_utils as fmc
from fmc_utils.utils.parallel import map_parallel


def test_map_parallel_keeps_order_and_bounds_prefetching():
    consumed = []

    def generate_items():
        for item in range(99):
            consumed.append(item)
            yield item

    def negate_after_delay(item):
        time.sleep(0.01 * (item % 3))
        return -item

    results = map_parallel(negate_after_delay, generate_items(), use_threads=True)
    assert [next(results) for _ in range(5)] == [0, -1, -2, -3, -4]
    assert len(consumed) < 25
    thread_count = threading.active_count()
    results.close()
    assert threading.active_count() < thread_count


@pytest.fixture(scope="module")
def address():
    """Start a Ray cluster of two one-core nodes, which connects only to loopback."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback only
        patch.setenv("RAY_worker_niceness", "0")  # or a busy machine starves them
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        ray = pytest.importorskip("ray")
        from ray.cluster_utils import Cluster

        # Even with statistics off, the API server queries cloud metadata services.
        patch.setattr("ray._private.node.Node.start_api_server", lambda self, **options: None)
        cluster = Cluster()
        for _ in range(2):
            cluster.add_node(num_cpus=1, num_gpus=0, object_store_memory=2**28)
        assert cluster.address.startswith("127.0.0.1:")
        patch.setenv("FMC_DEVICE", "cpu")
        yield cluster.address
        ray.shutdown()
        cluster.shutdown()


def test_map_items_on_cluster_equals_local_result_after_worker_is_killed(
    address, tmp_path, monkeypatch
):
    log_path = str(tmp_path / "loads")
    kill_marker = str(tmp_path / "killed")

    class Model(torch.nn.Linear):
        def __setstate__(self, state):
            super().__setstate__(state)
            with Path(log_path).open("a") as file:
                print(os.getpid(), file=file)

    model = Model(1, 1)
    driver_pid = os.getpid()

    def score(n):
        if n == 7 and os.getpid() != driver_pid and not Path(kill_marker).exists():
            Path(kill_marker).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return {"value": model(torch.tensor([float(n)])).item()}

    local = fmc.map_items(score, range(30), tmp_path / "local")
    monkeypatch.setenv("FMC_RAY", address)
    assert fmc.map_items(score, range(30), tmp_path / "cluster").equals(local)
    loads = Path(log_path).read_text().split()
    assert Path(kill_marker).exists()
    assert 2 <= len(loads) == len(set(loads)) <= 4
    with pytest.raises(ZeroDivisionError, match="The item was 0"):
        fmc.map_items(lambda n: {"value": 1 / n}, [1, 0], tmp_path / "cluster")


def test_cluster_workers_track_their_reads(address, tmp_path, monkeypatch):
    memo = {}

    def read_sum(index):
        if not memo:
            memo["offset"] = int((tmp_path / "offset").read_text())
        value = memo["offset"] + int((tmp_path / str(index)).read_text())
        return {"value": value, "time": time.time_ns()}

    def run_map():
        return fmc.map_items(read_sum, range(6), tmp_path / "cache")

    for name in ("offset", *range(6)):
        (tmp_path / str(name)).write_text("1")
    monkeypatch.setenv("FMC_RAY", address)
    assert run_map().equals(run_map())
    (tmp_path / "offset").write_text("2")
    (tmp_path / "5").write_text("5")
    table = run_map()
    assert table["value"].tolist() == [3, 3, 3, 3, 3, 7]
    monkeypatch.delenv("FMC_RAY")
    assert run_map().equals(table)


def test_fix_writes_the_same_files_from_a_cluster(address, tmp_path, monkeypatch, demo_images):
    source = tmp_path / "in"
    source.mkdir()
    for index, image in enumerate(demo_images):
        fmc.to_pil(image.rot90(index, (1, 2))).save(source / f"{index}.jpg")
    monkeypatch.setenv("FMC_PRECISION", "fp32")
    local = fmc.fix(source, tmp_path / "local")
    monkeypatch.setenv("FMC_RAY", address)
    assert fmc.fix(source, tmp_path / "cluster").equals(local)
    assert local.angle.any()
    for name in local.file:
        assert (tmp_path / "cluster" / name).read_bytes() == (
            tmp_path / "local" / name
        ).read_bytes()
