import json

from pipeline.tasks.planning.demo import write_drives
from tests.damage import assert_damage_is_handled
from tests.tasks.planning.harness import as_nuscenes, tiny_config


def test_any_video_poses_or_list_give_a_result_or_our_own_error(tmp_path):
    config = tiny_config(tmp_path / "data", data__demo_size=1, data__demo_seconds=2.0)
    write_drives(config.data, tmp_path / "data")
    config.data.frame_rate = None
    assert_damage_is_handled(config, tmp_path / "data")


def test_any_scenes_or_image_give_a_result_or_our_own_error(demo_root, tmp_path):
    camera = {"camera_intrinsic": [[1, 0, 0]] * 3, "camera_extrinsic": [[0, 0, 1, 0]] * 4}
    root = as_nuscenes(
        demo_root, tmp_path / "data", lambda scenes: [[each | camera for each in scenes[0][:3]]]
    )
    (root / "p3_val.json").write_text(json.dumps(json.loads((root / "p3_val.json").read_text())[0][:2]))
    for path in root.glob("nuscenes/*.png"):
        if path.stem not in ("0_0", "0_1", "0_2", "0_3", "3_0", "3_1", "3_2"):
            path.unlink()
    assert_damage_is_handled(tiny_config(root), root)
