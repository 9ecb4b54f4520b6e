from pathlib import Path
from types import SimpleNamespace

import fmc_utils as fmc
from fmc_utils.benchmarking import fix


def test_measure_accuracy_counts_each_image_upright_and_rotated():
    photos = fmc.demo_photos()
    lines = list(fix.measure_accuracy([photos["palace"], photos["uniform"]], None, 0))
    assert lines[0].startswith("Turned photos corrected: 100.0%")
    assert lines[0].endswith("n = 2")
    assert lines[2].startswith("Upright photos turned: 0.0%")


def test_measure_speed_compares_the_command_with_decoding_the_same_files(monkeypatch):
    file_counts = []

    def run_command(command, **options):
        file_counts.append(len(list(Path(command[-3]).glob("*.jpg"))))

    timestamps = iter([0, 6, 10, 12])
    clock = SimpleNamespace(perf_counter=lambda: next(timestamps))
    monkeypatch.setattr(fix, "subprocess", SimpleNamespace(run=run_command, DEVNULL=None))
    monkeypatch.setattr(fix, "time", clock)
    line = fix.measure_speed([fmc.demo_photos()["palace"]], 3, 0.01, 0)
    assert file_counts == [3]
    assert "6.0 s with start-up, 0.5 a second" in line
    assert "3.0 times the 2.0 s of decoding" in line
