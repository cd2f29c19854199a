"""A session survives interruptions and threads, and goes on only with the model that made it."""

import copy
import itertools
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
from support import random_model, tiny_config

import incantation_jax
from incantation_jax import UserError
from incantation_jax.streaming.session import Session


@pytest.fixture(scope="module")
def folder(encoder, tmp_path_factory):
    random_model(tiny_config(encoder)).save(path := tmp_path_factory.mktemp("model") / "model")
    return path


@pytest.fixture(scope="module")
def model(folder):
    return incantation_jax.load(folder)


def aged(model, steps):
    session = model.start(seed=2)
    for _ in range(steps):
        session.step()
    return session


def interrupted(call, line):
    """Whether `call` was cut off, as by Ctrl-C, before the `line`-th line that a session runs."""
    count = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(("session.py", "programs.py", "marks.py")):
            return None
        if event == "line" and next(count) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize(("call", "after"), [(Session.step, 41), (lambda s: s.rewind(37), 3)])
def test_an_interruption_at_any_line_leaves_it_as_before_or_as_after(model, call, after):
    start = aged(model, 40)
    following, seen = {40: start.fork().step(), after: aged(model, after).step()}, set()
    for line in itertools.count():
        session = start.fork()
        was_cut = interrupted(lambda session=session: call(session), line)
        seen.add(steps := len(session.prompts))
        np.testing.assert_array_equal(session.step(), following[steps])
        if not was_cut:
            break
    assert line > 20
    assert seen == {40, after}


def test_threads_take_turns(model, tmp_path):
    session, alone = model.start(seed=2), model.start(seed=2)

    def work(index):
        if index % 10 == 0:
            session.fork().step()
            session.save(tmp_path / f"{index}.session")
        return session.step().tobytes()

    with ThreadPoolExecutor(4) as pool:
        made = sorted(pool.map(work, range(100)))
    assert made == sorted(alone.step().tobytes() for _ in range(100))


def test_a_rewind_costs_by_its_length_and_not_by_the_sessions_age(model, tmp_path, monkeypatch):
    (live := aged(model, 1000)).save(tmp_path / "a.session")
    resumed, replayed, advance = model.resume(tmp_path / "a.session"), [], Session._advance
    monkeypatch.setattr(Session, "_advance", lambda *args: (replayed.append(1), advance(*args)))
    for steps in (1, 60, 150):
        ends = [live.fork(), resumed.fork()]
        for session in ends:
            replayed.clear()
            session.rewind(steps)
            assert len(replayed) <= 40 + 3 * steps
        np.testing.assert_array_equal(*(session.step() for session in ends))
    assert len(live.marks) == 8


@pytest.mark.parametrize(
    ("file", "part"),
    [("dit", "blocks/"), ("dit", "time_in/"), ("codec", "decoder/stem"), ("text", "features")],
)
def test_a_model_that_differs_in_any_part_refuses_the_session(model, folder, tmp_path, file, part):
    aged(model, 2).save(tmp_path / "a.session")
    path = shutil.copytree(folder, tmp_path / "other") / f"{file}.safetensors"
    incantation_jax.load(path.parent).resume(tmp_path / "a.session")
    arrays = safetensors.numpy.load_file(path)
    safetensors.numpy.save_file({k: v * (part not in k) for k, v in arrays.items()}, path)
    with pytest.raises(UserError, match=r"a\.session.* another model"):
        incantation_jax.load(path.parent).resume(tmp_path / "a.session")


def test_other_settings_refuse_it_by_name_and_another_precision_does_not(model, folder, tmp_path):
    aged(model, 2).save(path := tmp_path / "a.session")
    with pytest.raises(UserError, match=r"sampling\.student_steps was 2 and is now 3"):
        incantation_jax.load(folder, settings={"sampling.student_steps": 3}).resume(path)
    incantation_jax.load(folder, settings={"sampling.precision": "int8"}).resume(path).step()
    random_model(tiny_config(model.config.text.encoder)).resume(path)  # The same, never loaded.


def test_a_save_reads_no_weights(model, tmp_path):
    (session := aged(model, 2)).save(tmp_path / "a.session")
    session.model = light = copy.copy(model)
    vars(light).update(params=None, codec=None, conditioner=None)
    session.save(tmp_path / "b.session")
    assert (tmp_path / "a.session").read_bytes() == (tmp_path / "b.session").read_bytes()


def test_a_setting_that_could_take_no_effect_is_refused(model, folder):
    with pytest.raises(UserError, match=r"Load it again with settings=.*student_steps': 4"):
        model.config.sampling.student_steps = 4
    unused = {"sampling.teacher_steps": 4, "state.observer_steps": 4}
    unused |= {"ablation.history": "causal", "ablation.text_on": "all"}
    for name, value in unused.items():
        with pytest.raises(UserError, match=f"{name} would do nothing"):
            incantation_jax.load(folder, settings={name: value})


@pytest.mark.parametrize(
    ("old", "new", "field"),
    [
        ('"cast"', '"crew"', "cast"),
        ('"heads": 2', '"heads": 0', "model.heads"),
        ('"heads": 2', '"heads": "2"', "model.heads"),
        ('"heads": 2', '"heads": 5', "model.heads"),
        ('"heads": 2,', "", "model.heads"),
        ('"causal": true', '"causal": "false"', "causal"),
        ('"world": ""', '"world": "mars"', "cast.world"),
        ('"leads": ["Player"', '"leads": ["Nobody"', "cast.leads"),
        ('"height": 48', '"height": 96', "opening.safetensors"),
    ],
)
def test_an_edited_description_is_named_with_its_field(folder, tmp_path, old, new, field):
    path = shutil.copytree(folder, tmp_path / "model") / "model.json"
    text = json.dumps(json.loads(path.read_text()))
    assert old in text
    path.write_text(text.replace(old, new))
    with pytest.raises(UserError, match=f"model.json: .*{field}"):
        incantation_jax.load(path.parent)
