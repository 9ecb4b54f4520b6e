import pandas as pd
import pytest

import fmc_utils as fmc


def test_write_benchmark_renders_the_viewpoints_in_its_table(tmp_path):
    assets = fmc.demo_objects()
    attacks = {assets[name]: fmc.Ranges() for name in ("mug", "vase")}
    for _ in range(2):
        fmc.write_benchmark(attacks, tmp_path / "imagenet", views=3)
    table = pd.read_csv(tmp_path / "imagenet/viewpoints.csv")
    photos = fmc.imagenet_photos(tmp_path)
    assert [photo.label for photo in photos] == [504] * 3 + [883] * 3
    assert table.azimuth.is_unique
    expected = assets["vase"].load().render(table[fmc.COORDINATES].to_numpy()[-1])
    actual = fmc.load_image(tmp_path / "imagenet" / table.file.iloc[-1])
    assert (actual - expected).abs().mean() < 1e-3
    with pytest.raises(FileExistsError, match="holds other files"):
        fmc.write_benchmark(attacks, tmp_path / "imagenet", views=2)
