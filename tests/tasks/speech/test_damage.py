import soundfile

from pipeline.tasks.speech.demo import write_splits
from tests.damage import assert_damage_is_handled
from tests.tasks.speech.harness import edit_records, tiny_config


def test_any_annotations_prompts_or_sound_give_a_result_or_our_own_error(tmp_path):
    write_splits(tmp_path, clips=4)
    for name in ("more.flac", "more.mp3"):
        soundfile.write(tmp_path / name, soundfile.read(tmp_path / "train" / "0000.wav")[0], 22050)
    edit_records(
        tmp_path / "train.json", lambda records: records[0].update(expand_wav=["more.flac", "more.mp3"])
    )
    assert_damage_is_handled(tiny_config(tmp_path, compile="off"), tmp_path)
