import pandas as pd
import pytest

import fmc_utils as fmc


def test_save_does_not_interpret_formulas_or_mathtext(tmp_path, make_random_tensor):
    figure = fmc.show(make_random_tensor(3, 4, 4), [r"$\oops$"], caption=r"$\neither$")
    table = pd.DataFrame({"item": ["=1+1.jpg"], "value": [-1.5]})
    fmc.Run("07_x", out=tmp_path).save("part", table, figure)
    assert (tmp_path / "demo/07_x_part.csv").read_text() == "item,value\n'=1+1.jpg,-1.5\n"
    assert sorted(path.suffix for path in (tmp_path / "demo").iterdir()) == [".csv", ".png", ".txt"]


def test_run_rejects_missing_data_directory_and_unknown_profile(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        fmc.Run("07_x", "study", tmp_path / "absent")
    with pytest.raises(ValueError, match="demo, study or paper"):
        fmc.Run("07_x", "full")


def test_save_computes_partial_checksum_from_checksum_table_only(tmp_path, capsys):
    for stable, unstable in (1, 0.1), (1, 0.2), (2, 0.2):
        table = pd.DataFrame({"stable": [stable], "unstable": [unstable]})
        fmc.Run("07_x", out=tmp_path).save("part", table, checksum_table=table[["stable"]])
    first, second, third = capsys.readouterr().out.splitlines()
    assert first == second != third
