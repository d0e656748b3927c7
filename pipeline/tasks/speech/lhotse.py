"""Lhotse's manifests: cuts, or supervisions beside their recordings. Each supervision becomes a record."""

import re
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError
from pipeline.data import records
from pipeline.data.coco import entries, id_field
from pipeline.data.files import find_path
from pipeline.data.records import Tally, located
from pipeline.data.text import read_json_records

_PLAIN_CUTS = ("MonoCut", "MultiCut", "Cut")


def read(path: Path, tally: Tally) -> list[tuple[str, Any]]:
    """(the file and line, a record in the fields of a NeMo manifest)"""
    found = []
    recordings: dict[int | str, Any] = {}
    for where, entry in read_json_records(path):
        with located(where):
            if "recording_id" in records.mapping(entry, "the record"):
                recordings = recordings or _read_recordings(path)
                if (key := id_field(entry, "recording_id")) not in recordings:
                    raise InputError(f"recording_id {key!r} is not among the recordings.")
                found.append((where, _record(entry, recordings[key], 0.0)))
                continue
            if entry.get("type", "Cut") not in _PLAIN_CUTS:
                raise InputError(
                    f"a {entry['type']} is not read. Write its sound out with Lhotse's save_audios."
                )
            start, supervisions = (
                records.number(records.field(entry, "start"), "start"),
                entries(entry, "supervisions"),
            )
            tally.add("Cuts with no supervision, left out", entry.get("id"), not supervisions)
            for number, supervision in enumerate(supervisions, start=1):
                record = _record(supervision, records.field(entry, "recording"), start)
                found.append((f"{where}, supervision {number}", record))
    return found


def _read_recordings(supervisions: Path) -> dict[int | str, Any]:
    name = re.sub("supervisions", "recordings", supervisions.name, flags=re.IGNORECASE)
    path = find_path(supervisions.parent, name, name.removesuffix(".gz"), f"{name}.gz")
    if path is None or path == supervisions:
        raise InputError(
            "a file of supervisions needs one beside it with recordings in place of that word in its name."
        )
    recordings = {}
    for where, recording in read_json_records(path):
        with located(where):
            recordings[id_field(recording, "id")] = recording
    return recordings


def _record(supervision: Any, recording: Any, cut_start: float) -> dict[str, Any]:
    """A supervision's start counts from its cut's."""
    start = cut_start + records.number(records.field(supervision, "start"), "start")
    channels = supervision.get("channel", 0)
    channel = records.integer(channels[0] if channels and isinstance(channels, list) else channels, "channel")
    sources = entries(recording, "sources")
    for transform in records.sequence(recording.get("transforms") or [], "transforms"):
        if (name := records.field(transform, "name")) != "Resample":
            raise InputError(f"the transform {name} is not applied here. Use a manifest from before it.")
    for source in sources:
        held = [records.integer(value, "each of channels") for value in entries(source, "channels")]
        if channel not in held:
            continue
        if (kind := records.field(source, "type")) != "file":
            raise InputError(
                f"a source of type {kind!r} is not read, only files. Write it out with Lhotse's save_audios."
            )
        return {
            "audio_filepath": records.field(source, "source"),
            "offset": round(start, 6),
            "duration": records.field(supervision, "duration"),
            "channel": held.index(channel),
        } | {key: supervision[key] for key in ("text",) if key in supervision}
    raise InputError(f"no source of its recording has the channel {channel}.")
