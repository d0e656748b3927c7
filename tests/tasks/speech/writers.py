"""A few transcribed clips, written in each format."""

import csv
import gzip
import json

import numpy as np
import soundfile

RATE = 16_000
SPLITS = {
    "train": {"19-198-0000": "hum", "19-198-0001": '"Beep," she said; twice', "19-198-0002": '"hiss'},
    "dev": {"84-121-0000": "café hum"},
}


def sound_of(name):
    rng = np.random.default_rng(sum(name.encode()))
    return rng.integers(-9000, 9000, 4000 + 160 * int(name[-1]), np.int16)


def write_clips(folder, names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        soundfile.write(folder / f"{name}.wav", sound_of(name), RATE)


def write_lines(path, records):
    content = "".join(json.dumps(record) + "\n" for record in records).encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def write_salmonn(root):
    for split, texts in SPLITS.items():
        write_clips(root / "clips", texts)
        records = [{"path": f"clips/{name}.wav", "text": text} for name, text in texts.items()]
        (root / f"{split}.json").write_text(json.dumps({"annotation": records}))


def write_nemo(root):
    """Its paths are another machine's, and its durations are rounded."""
    for split, texts in SPLITS.items():
        write_clips(root / "wav", texts)
        records = [
            {
                "audio_filepath": f"/data/wav/{name}.wav",
                "duration": round(len(sound_of(name)) / RATE, 1),
                "text": text,
            }
            for name, text in texts.items()
        ]
        write_lines(root / f"{split}_manifest.json", records)


def lhotse_pair(name, text):
    """(recording, supervision)"""
    timing = {"duration": len(sound_of(name)) / RATE}
    source = {"type": "file", "channels": [0], "source": f"wav/{name}.wav"}
    recording = {"id": name, "sources": [source], "sampling_rate": RATE, **timing}
    return recording, {"id": name, "recording_id": name, "start": 0, **timing, "channel": 0, "text": text}


def write_lhotse_cuts(root):
    for split, texts in SPLITS.items():
        write_clips(root / "wav", texts)
        cuts = [
            {
                "id": "cut",
                "start": 0,
                "supervisions": [supervision],
                "recording": recording,
                "type": "MonoCut",
            }
            for recording, supervision in map(lhotse_pair, texts, texts.values())
        ]
        write_lines(root / f"cuts_{split}.jsonl", cuts)


def write_lhotse_supervisions(root):
    for split, texts in SPLITS.items():
        write_clips(root / "wav", texts)
        recordings, supervisions = zip(*map(lhotse_pair, texts, texts.values()), strict=True)
        write_lines(root / f"demo_recordings_{split}.jsonl.gz", recordings)
        write_lines(root / f"demo_supervisions_{split}.jsonl.gz", supervisions)


def write_common_voice(root):
    """Nothing is quoted, and validated.tsv repeats the splits."""
    everything = {name: text for texts in SPLITS.values() for name, text in texts.items()}
    write_clips(root / "clips", everything)
    for split, texts in {**SPLITS, "validated": everything}.items():
        rows = [f"ab12\t{name}.wav\t{text}\t2\t\n" for name, text in texts.items()]
        (root / f"{split}.tsv").write_text("".join(["client_id\tpath\tsentence\tup_votes\tage\n", *rows]))


def write_metadata(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("file_name", "transcription"), *rows])


def write_audio_folders(root):
    for split, texts in SPLITS.items():
        write_clips(root / split, texts)
        write_metadata(root / split / "metadata.csv", [(f"{name}.wav", text) for name, text in texts.items()])


def write_one_metadata_file(root):
    rows = []
    for split, texts in SPLITS.items():
        write_clips(root / "data" / split, texts)
        rows += [(f"data/{split}/{name}.wav", text) for name, text in texts.items()]
    write_metadata(root / "metadata.csv", rows)


def write_librispeech(root):
    for split, texts in SPLITS.items():
        speaker, chapter, _ = next(iter(texts)).split("-")
        folder = root / f"{split}-clean" / speaker / chapter
        write_clips(folder, texts)
        lines = [f"{name} {text}\n" for name, text in texts.items()]
        (folder / f"{speaker}-{chapter}.trans.txt").write_text("".join(lines))


WRITERS = {
    "nemo": write_nemo,
    "lhotse cuts": write_lhotse_cuts,
    "lhotse supervisions": write_lhotse_supervisions,
    "common voice": write_common_voice,
    "audio folders": write_audio_folders,
    "one metadata file": write_one_metadata_file,
    "librispeech": write_librispeech,
}
