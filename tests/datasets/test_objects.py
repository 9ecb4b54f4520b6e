import torch
import trimesh

import fmc_utils as fmc

FRONT = [0, 0, 90, 3, 0, 0]


def test_labelled_objects_reads_labels_from_table(tmp_path):
    (tmp_path / "objects").mkdir()
    trimesh.creation.cone(0.4, 1, sections=24).export(tmp_path / "objects/cone.glb")
    (tmp_path / "objects/objects.csv").write_text("file,class_index\r\ncone.glb,7\r\n", "utf-8-sig")
    (asset,) = fmc.labelled_objects(tmp_path)
    assert asset.label == 7
    assert torch.equal(*(asset.load().render(FRONT, 8) for _ in range(2)))
