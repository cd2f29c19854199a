"""From recordings to a data folder, a shard at a time.

Hosts share the shards out between them. A finished shard leaves a receipt, so the same command
takes up an interrupted one where it stopped, on any number of hosts.
"""

import dataclasses
import functools
import hashlib
import itertools
import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pydantic
from etils import epath
from tqdm import tqdm

from incantation_jax.codecs import taehv_weights
from incantation_jax.codecs.codec import Codec, encode_stream
from incantation_jax.core.clock import LATENTS_PER_SECOND
from incantation_jax.core.config import Config, frame_sizes, settings_of
from incantation_jax.core.errors import UserError
from incantation_jax.core.paths import in_bucket
from incantation_jax.core.section import differences
from incantation_jax.core.settings import Settings
from incantation_jax.data import codec_loss, dataset, filming, sources, summary
from incantation_jax.data.codec_fitting import fit_codec
from incantation_jax.data.dataset import CODEC, HELD_OUT, PLAN, TRAIN, UNFINISHED, Episode, Plan
from incantation_jax.data.shards import Shards
from incantation_jax.data.sources import Footage
from incantation_jax.media import timeline
from incantation_jax.media.timeline import Prompt, Recording
from incantation_jax.runtime import disk, files, hosts, locks, stored, target, tensor_files
from incantation_jax.weights import build, model_folder, pretrained

_SHARD_BYTES = 2**23  # Shorter recordings share a shard. At 480x832 this is 14 s of Wan's latents.
_FOOTAGE = "footage"
_RECEIPT = re.compile(rf"({TRAIN}|{HELD_OUT})-\d+\.json")
_log = logging.getLogger(__name__)


class _Receipt(pydantic.BaseModel):
    episodes: list[Episode] = pydantic.Field(min_length=1)
    digest: str


class _Task(NamedTuple):
    split: str
    shard: int
    recordings: list[Recording]

    def receipt(self, out: Path) -> Path:
        return out / UNFINISHED / f"{self.split}-{self.shard}.json"


def _tasks(split: str, recordings: Sequence[Recording], frame_bytes: int) -> Iterator[_Task]:
    task, size = _Task(split, 0, []), 0
    for recording in recordings:
        own = frame_bytes * (1 + timeline.whole_latents(recording.timelines))
        if task.recordings and size + own > _SHARD_BYTES:
            yield task
            task, size = _Task(split, task.shard + 1, []), 0
        task.recordings.append(recording)
        size += own
    yield task


def _encode(
    task: _Task, codec: Codec, sizes: Sequence[Shards], table: Mapping[Prompt, int], out: Path
) -> None:
    episodes, contents, first = [], hashlib.sha256(), 0
    with ExitStack() as stack:
        writers = [stack.enter_context(each.writing(task.split, task.shard)) for each in sizes]
        for recording in task.recordings:
            # Frame 0 has no prompt. Video that outlasts the labels has no sentences.
            labelled = sources.labelled_prompts(recording)
            prompts = itertools.chain([()], labelled, itertools.repeat(()))
            frame_streams = sources.open_frame_streams(recording, [each.size for each in sizes])
            streams = [encode_stream(codec, frames) for frames in frame_streams]
            length = 0
            for latents, prompt in zip(zip(*streams, strict=True), prompts, strict=False):
                for add, latent in zip(writers, latents, strict=True):
                    if not np.all(np.abs(latent) <= np.finfo(np.float16).max):
                        raise UserError(
                            f"{recording.name}: its latents at {length / LATENTS_PER_SECOND:g} s "
                            "are not finite in float16. Is the codec sound, and meant for it?"
                        )
                    add(latent, table[prompt])
                contents.update(latents[0].tobytes() + repr(prompt).encode())
                length += 1
            if length < 2:
                raise UserError(f"{recording.name} is shorter than one latent frame of 0.25 s.")
            entities = list(recording.timelines)
            episodes.append(Episode(recording.name, entities, task.shard, first, length))
            first += length
    receipt = _Receipt(episodes=episodes, digest=contents.hexdigest())
    files.write_json(task.receipt(out), receipt.model_dump())


def _encode_share(tasks: Sequence[_Task], codec: Codec, *how: Any) -> None:
    """This host's tasks, on all its accelerators."""
    hardware = target.here()
    devices = hardware.devices[: 1 if hardware.platform == "cpu" else None]
    waiting = list(reversed(tasks))
    with tqdm(desc="shards", total=len(tasks), disable=None) as bar:

        def work(device: Any) -> None:
            here = jax.device_put(codec, device)
            try:
                while task := (waiting and waiting.pop()):
                    _encode(task, here, *how)
                    bar.update()
            finally:
                waiting.clear()  # A fault, or an interruption, stops the other devices too.

        with futures.ThreadPoolExecutor(len(devices)) as pool:
            others = [pool.submit(work, device) for device in devices[1:]]
            work(devices[0])
            for other in others:
                other.result()


def _predates_taps(begun: Plan) -> bool:
    """Version 0.3.0 read a user's labels and video by other rules, which must not be mixed in."""
    return "manifest" in begun.origin and begun.sources is None


def _require_usable(out: Path, plan: Plan, config: Settings, footage: Footage | None) -> None:
    """`out` is empty, or holds an unfinished run of the same plan."""
    if (begun := dataset.begun_plan(out)) is None:
        return
    apart = {"origin", "sources", "splits_by_content"}
    apart |= {*["labels_digest", "sizes"] * _predates_taps(begun)}
    settings = (each.model_dump(exclude=apart, exclude_none=True) for each in (begun, plan))
    if changed := sources.changes(begun, config, footage) or differences(*settings):
        raise UserError(
            f"{out} was begun from other files or under other settings: {'; '.join(changed)}. "
            "Remove it, or choose another folder."
        )


def _write_plan(out: Path, plan: Plan) -> None:
    files.write_json(out / UNFINISHED / PLAN, plan.model_dump(exclude_none=True))


def _remove_receipts(out: Path) -> None:
    files.remove_drafts(out / UNFINISHED)
    for path in files.children(out / UNFINISHED):
        if _RECEIPT.fullmatch(path.name):
            path.unlink()


def _film(config: Settings, out: Path, plan: Plan) -> None:
    if in_bucket(out):
        raise UserError(f"{config.data.world} is filmed into a local folder, and {out} is not one.")
    if not (out / _FOOTAGE).exists():
        _write_plan(out, plan)
        files.remove_drafts(out, [_FOOTAGE])
        filming.film(config, out / _FOOTAGE)


def _begin(config: Settings, out: Path, plan: Plan, train: list[Recording]) -> None:
    if (begun := dataset.begun_plan(out)) and _predates_taps(begun):
        _log.info("An earlier version began %s, so its shards are made again.", out)
        _remove_receipts(out)
        epath.Path(out / "shards").rmtree(missing_ok=True)
    _write_plan(out, plan)
    files.remove_drafts(out, [CODEC, codec_loss.PICTURE, dataset.DESCRIPTION])
    for folder in files.children(out / "shards"):
        files.remove_drafts(folder)
    if (out / CODEC).exists():
        _log.info("Going on with %s.", out)
    elif start := model_folder.to_fine_tune(config):
        with files.staged(out / CODEC) as draft:
            files.copy(start / model_folder.CODEC, draft)
    elif config.codec.kind == "wan":
        tensor_files.save(out / CODEC, pretrained.obtain(config).vae_weights())
    elif config.codec.kind == "taehv":
        tensor_files.save(out / CODEC, taehv_weights.load_codec_params(config.codec))
    else:
        _log.info("Fitting the codec.")
        tensor_files.save(out / CODEC, fit_codec(config, train).params)


def _finish(
    out: Path,
    table: Mapping[Prompt, int],
    tasks: Sequence[_Task],
    sizes: Sequence[Shards],
    codec: Codec,
) -> None:
    episodes: dict[str, list[Episode]] = {}
    lengths: dict[str, list[int]] = {}
    contents = hashlib.sha256()
    for task in tasks:
        receipt = stored.parse(_Receipt, task.receipt(out).read_bytes(), task.receipt(out))
        if [each.name for each in receipt.episodes] != [each.name for each in task.recordings]:
            raise UserError(f"{task.receipt(out)} is damaged. Remove it, and run this again.")
        episodes.setdefault(task.split, []).extend(receipt.episodes)
        lengths.setdefault(task.split, []).append(sum(each.length for each in receipt.episodes))
        contents.update(receipt.digest.encode())
    for shards in sizes:
        shards.describe(lengths)
    plan = dataset.begun_plan(out)
    assert plan is not None
    split = HELD_OUT if HELD_OUT in episodes else TRAIN
    shown = [each for task in tasks if task.split == split for each in task.recordings]
    loss = codec_loss.report(codec, shown, sizes[0].size, out)
    training = [each for task in tasks if task.split == TRAIN for each in task.recordings]
    trained_prompts = sources.prompt_table(training)
    description = plan.model_dump(exclude_none=True) | {
        "prompts": list(table),
        "validation_only_prompts": [i for each, i in table.items() if each not in trained_prompts],
        "shards": sizes[0].counts,
        "codec_digest": files.digest(out / CODEC),
        "codec_loss": loss,
        "digest": contents.hexdigest(),
        "splits": {split: list(map(dataclasses.asdict, each)) for split, each in episodes.items()},
    }
    files.write_json(out / dataset.DESCRIPTION, description)
    _remove_receipts(out)
    (out / UNFINISHED / PLAN).unlink()
    if (out / UNFINISHED).exists() and not files.children(out / UNFINISHED):
        (out / UNFINISHED).rmdir()
    by_name = {each.name: each for task in tasks for each in task.recordings}
    made = {s: [(by_name[e.name], e.length - 1) for e in es] for s, es in episodes.items()}
    _log.info("%s", "\n".join(summary.summarise(made)))
    message = "Through the codec, %s video has a PSNR of %.1f dB and an SSIM of %.3f. See %s."
    kind = "held-out" if split == HELD_OUT else "training"
    _log.info(message, kind, loss["psnr"], loss["ssim"], out / codec_loss.PICTURE)


def _require_disk(out: Path, tasks: Sequence[_Task], sizes: Sequence[Shards]) -> None:
    frame_bytes = sum(2 * math.prod(each.shape) for each in sizes)
    left = [task for task in tasks if not task.receipt(out).exists()]
    frames = [sum(1 + timeline.whole_latents(r.timelines) for r in t.recordings) for t in left]
    held = max(frames, default=0) if in_bucket(out) else sum(frames)
    disk.require_room("The data", [(out, held * frame_bytes)], "Free some, or choose another disk.")


def prepare(config: Config, out: Path, footage: Footage | None = None) -> None:
    """Writes the data folder `out`. Nothing trains on it until it is finished."""
    config = settings_of(config)
    start = model_folder.to_fine_tune(config)
    plan = Plan(
        format_version=dataset.FORMAT_VERSION,
        origin=sources.origin(config, footage),
        sizes=frame_sizes(config),
        encoding=dataset.encoding(config),
        codec_digest=files.digest(start / model_folder.CODEC) if start else None,
        splits_by_content=True,
    )
    require_usable = functools.partial(_require_usable, out, plan, config, footage)
    hosts.on_leader(require_usable)
    filmed = None
    if footage is None and filming.is_filmed(config):
        hosts.on_leader(lambda: _film(config, out, plan))
        filmed = Footage(out / _FOOTAGE / filming.MANIFEST)
    recordings = sources.read_recordings(config, footage or filmed)
    table = sources.prompt_table(recordings)
    # Which recordings are skipped as faulty can change while the manifest stays the same.
    labels = repr([(each.name, each.timelines) for each in recordings])
    plan.labels_digest = hashlib.sha256(labels.encode()).hexdigest()
    if footage:
        plan.sources = hosts.on_leader(functools.partial(sources.survey, recordings, footage))
    if config.pretrained.folder:
        plan.vae_digest = pretrained.obtain(config).vae_digest
    # An unfinished directory keeps the rule that its shards were split by.
    begun = hosts.together(lambda: dataset.begun_plan(out))
    plan.splits_by_content = begun is None or begun.splits_by_content
    videos = plan.sources if plan.splits_by_content else None
    splits = sources.split_recordings(recordings, config.data.held_out, config.seed, videos)
    frame_bytes = 2 * math.prod(build.latent_shape(config))
    tasks = [task for each in splits.items() for task in _tasks(*each, frame_bytes)]
    counts = {task.split: task.shard + 1 for task in tasks}
    sizes = [Shards(out, size, build.latent_shape(config, size), counts) for size in plan.sizes]
    hosts.on_leader(lambda: _require_disk(out, tasks, sizes))

    with locks.locked(out):
        hosts.on_leader(require_usable)
        hosts.on_leader(lambda: _begin(config, out, plan, splits[TRAIN]))
        # Every host sees the same receipts here, since none writes one until all have looked.
        left = hosts.together(lambda: [task for task in tasks if not task.receipt(out).exists()])
        codec = build.build_codec(config, tensor_files.load(out / CODEC))
        share = left[jax.process_index() :: jax.process_count()]
        hosts.together(functools.partial(_encode_share, share, codec, sizes, table, out))
        hosts.on_leader(lambda: _finish(out, table, tasks, sizes, codec))
    if HELD_OUT not in splits:
        reason = (
            "there is only one distinct recording" if config.data.held_out else "data.held_out is 0"
        )
        _log.warning("There is no held-out split, since %s.", reason)
