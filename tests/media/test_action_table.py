import json

import av
import numpy as np
import pytest
from support import write_clip

from incantation_jax import UserError
from incantation_jax.data.summary import summarise
from incantation_jax.media import manifest, timeline
from incantation_jax.media.action_table import read_timelines
from incantation_jax.media.label_map import read_label_map

IDS = "entity,id,action\nPlayer,0,Standing\nPlayer,1,Jump\nPlayer,2,Jump\n"
BUTTONS = "entity,buttons,action\nMario,none,Standing\nMario,A,Jump\nMario,Left + A,Leap left\n"
CODES = [0] * 9 + [1, 2] * 2 + [0] * 4
PRESSED = [(0, 0)] * 5 + [(0, 1)] * 4 + [(1, 1)] * 4 + [(1, 0)] * 4


def recording(folder, table, labels=IDS, frames=17, times=None, video="clip.mp4", **more):
    """Frame j has the brightness 8j, modulo 256."""
    pixels = np.tile(np.uint8(8 * np.arange(frames) % 256)[:, None, None, None], (1, 16, 16, 3))
    write_clip(folder / video, pixels, times)
    name = "table.csv" if isinstance(table, str) else "table.npy"
    (folder / name).write_text(table) if isinstance(table, str) else np.save(folder / name, table)
    (folder / "map.csv").write_text(labels)
    (folder / "m.jsonl").write_text(json.dumps({"video": video, "action_table": name, **more}))
    (found,) = manifest.read_recordings(folder / "m.jsonl", {}, read_label_map(folder / "map.csv"))
    return found


def csv(header, rows):
    return "\n".join([header, *(",".join(map(str, np.ravel(row))) for row in rows)])


def actions(found, entity):
    return timeline.latent_actions(found.timelines[entity], 4)


@pytest.mark.parametrize(
    "table",
    [
        csv("action", CODES),
        csv("frame,PLAYER,action", [(j, code, 7) for j, code in enumerate(CODES)]),
        csv("action", [f"{code:.18e}" for code in CODES]),
        np.array(CODES, np.uint8),
        np.array(CODES, np.float32)[:, None],
    ],
)
def test_ids_become_phrases_in_any_form_of_table(tmp_path, table):
    found = recording(tmp_path, table)
    assert actions(found, "Player") == ["Standing", "Standing", "Jump", "Standing"]
    assert len(found.timelines["Player"]) == 3


@pytest.mark.parametrize(
    ("table", "more"),
    [
        (csv("left,a,select", [(*row, 1) for row in PRESSED]), {}),
        (csv("action", ["none"] * 5 + ["a"] * 4 + ["A+LEFT"] * 4 + ["Left"] * 4), {}),
        (np.array(PRESSED, bool), {"action_columns": ["LEFT", "A"]}),
    ],
)
def test_buttons_become_phrases_and_a_chord_that_the_map_lacks_is_reported(
    tmp_path, table, more, caplog
):
    found = recording(tmp_path, table, BUTTONS, **more)
    assert actions(found, "Mario") == ["Standing", "Jump", "Leap left", None]
    assert "lacks the IDs left." in caplog.text


TWO_PADS = "entity,buttons,action\nRed,none,Wait\nRed,Up,Rise\nBlue,none,Wait\nBlue,Up,Rise\n"


@pytest.mark.parametrize("header", ["Red.Up,Blue.Up", "red_up,BLUE UP", "Up,Blue:Up"])
def test_each_entity_reads_its_own_button_columns(tmp_path, header):
    found = recording(tmp_path, csv(header, PRESSED), TWO_PADS)
    assert actions(found, "Red") == ["Wait", "Wait", "Rise", "Rise"]
    assert actions(found, "Blue") == ["Wait", "Rise", "Rise", "Wait"]


def test_a_button_column_that_two_entities_would_share_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"table.csv: Blue and Red would both read the column 'up'"):
        recording(tmp_path, csv("Up,Up.1", PRESSED), TWO_PADS)


def test_unnamed_columns_are_ignored_and_unmapped_buttons_are_summarised(tmp_path):
    table = np.array([(1, 1, *row, row[0], 0, 7) for row in PRESSED])
    names = [None, None, "Left", "A", "B", "Select", "Score"]
    found = recording(tmp_path, table, BUTTONS, action_columns=names)
    assert actions(found, "Mario")[:3] == ["Standing", "Jump", "Leap left"]
    (line,) = (each for each in summarise({"train": [(found, 4)] * 2}) if "never names" in each)
    assert "'b', which is pressed in 16 frame(s)" in line


@pytest.mark.parametrize("video", ["clip.ts", "clip.mkv"])
def test_rows_follow_the_frames_that_decode_in_a_stream_cut_between_key_frames(tmp_path, video):
    with av.open(str(path := tmp_path / video), "w") as output:
        options = {"x264-params": "keyint=10:scenecut=0:bframes=0:repeat-headers=1"}
        stream = output.add_stream("libx264", rate=16, options=options, width=32, height=32)
        pixels = (np.full((32, 32, 3), 8 * index, np.uint8) for index in range(30))
        frames = [*(av.VideoFrame.from_ndarray(each, "rgb24") for each in pixels), None]
        output.mux([packet for frame in frames for packet in stream.encode(frame)][3:])
    (tmp_path / "map.csv").write_text(IDS)
    labels = read_label_map(tmp_path / "map.csv")
    np.save(table := tmp_path / "table.npy", np.uint8(np.arange(20) >= 8))
    assert read_timelines(table, path, labels)[0]["Player"][1].start == pytest.approx(0.5, abs=0.01)
    np.save(table, np.zeros(27, np.uint8))
    with pytest.raises(UserError, match=r"has 27 rows, and .* has 20 frames"):
        read_timelines(table, path, labels)


@pytest.mark.parametrize("video", ["clip.mp4", "clip.mkv"])
@pytest.mark.parametrize(
    "times", [np.arange(90) / 60, np.arange(30) / 16, np.arange(40) ** 1.3 / 80]
)
def test_each_frame_that_is_read_has_its_own_rows_action_at_any_rate(tmp_path, video, times):
    labels = csv("entity,id,action", [("Player", j, f"Row {j % 32}") for j in range(len(times))])
    found = recording(tmp_path, np.arange(len(times)), labels, len(times), times, video)
    events = found.timelines["Player"]
    for index, frame in enumerate(found.frames((16, 16))):
        (event,) = (e for e in events if e.start - 1e-6 <= index / 16 < e.end - 1e-6)
        assert event.action == f"Row {round(frame.mean() / 8)}"


@pytest.mark.parametrize(
    ("table", "labels", "message"),
    [
        (csv("action", CODES[1:]), IDS, r"table.csv has 16 rows, and .*clip.mp4 has 17 frames"),
        (np.zeros(18, int), IDS, r"table.npy has 18 rows, and .*clip.mp4 has 17 frames"),
        (csv("action", [*CODES[1:], 0.5]), IDS, r"table.csv, line 18: an ID is a whole number"),
        (csv("action", ["1.2E+07"] * 17), IDS, "line 2: an ID is a whole number"),
        (np.zeros((17, 2)), IDS, r"has 2 column\(s\), which action_columns must name"),
        (np.zeros((17, 2, 2)), IDS, "must hold numbers or text"),
        (np.array([{}] * 17), IDS, "is not one array"),
        (csv("left,a", [(0, 2)] * 17), BUTTONS, "line 2: a: a button is 0 or 1, not '2'"),
        (csv("left", [0] * 17), BUTTONS, "no column for Mario, nor for its button 'a'"),
        (csv("action", CODES), IDS + "Ogre,0,Roar\n", "no column for Player"),
        (csv("frame,action", [(-j, 0) for j in range(17)]), IDS, "line 3: frame -1 comes after"),
        (csv("0", CODES), IDS, "no line is a header with any of the columns Player, action"),
    ],
)
def test_a_table_that_cannot_be_right_is_refused_with_its_cause(tmp_path, table, labels, message):
    with pytest.raises(UserError, match=message):
        recording(tmp_path, table, labels)
