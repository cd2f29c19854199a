"""The benchmark's baseline: the student in PyTorch, as a script that baseline.py talks to.

It has the savings of our own path: fused projections and attention, a preallocated cache, past keys
rotated once a frame, modulation computed once, text keys that are cut to the prompt and remembered,
and a commit that shares the next frame's first pass and ends at its last keys.
"""

import itertools
import json
import math
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

EPSILON = 1e-6


def as_modules(tensors: dict[str, Tensor], prefix: str) -> Any:
    """Our tree of weights as PyTorch's own layers, which its compiler can freeze and repack."""
    if (kernel := tensors.get(f"{prefix}/kernel")) is not None:
        layer: Any
        if kernel.ndim == 2:
            layer, weight = nn.Linear(1, 1), kernel.T.contiguous()
        else:
            layer = nn.Conv2d(*kernel.shape[2:], len(kernel), padding=len(kernel) // 2)
            weight = kernel.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
        bias = tensors.get(f"{prefix}/bias")
        layer.weight = nn.Parameter(weight)
        layer.bias = None if bias is None else nn.Parameter(bias.to(kernel.dtype))
        return layer
    if prefix in tensors:
        return nn.Parameter(tensors[prefix])
    module, start = nn.Module(), f"{prefix}/"
    for name in {key.removeprefix(start).split("/")[0] for key in tensors if key.startswith(start)}:
        setattr(module, name.replace(".", "_"), as_modules(tensors, start + name))
    return module


def dense(layer: Any, x: Tensor) -> Tensor:
    return layer(x.to(layer.weight.dtype))


def mlp(layers: Any, x: Tensor) -> Tensor:
    return layers.down(F.gelu(dense(layers.up, x), approximate="tanh"))


def modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=EPSILON), 1 + scale)


def rms(norm: Any, x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], norm.scale.to(x.dtype), EPSILON)


def rotate(x: Tensor, turn: Tensor) -> Tensor:
    pairs = x.float().unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():  # It fuses real arithmetic, and eager mode complex.
        (a, b), (cos, sin) = pairs.unbind(-1), turn.unbind(-1)
        turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1)
    else:
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(turn))
    return turned.flatten(-2).to(x.dtype)


class BlockDecoder(nn.Module):
    def __init__(self, weights: Any, stride: int) -> None:
        super().__init__()
        self.weights, self.stride = weights, stride

    def forward(self, latent: Tensor, before: Any) -> tuple[Tensor, Any]:
        (batch, height, width, _), layers = latent.shape, self.weights.decoder
        padded = F.pad(latent, (0, 0, 1, 1, 1, 1))
        corners = ((1, 1), (1, 0), (1, 2), (0, 1), (2, 1))
        around = [padded[:, y : y + height, x : x + width] for y, x in corners]
        x = layers.stem(torch.cat([*around, latent if before is None else before], -1))
        for mix in (layers.mix_0, layers.mix_1):
            x = x + mix(x.relu())
        x = (layers.head(x.relu()) + self.weights.mean).unflatten(-1, (4, self.stride, -1))
        video = x.permute(0, 3, 1, 4, 2, 5).reshape(batch, 4, height * self.stride, -1, 3)
        return video * 127.5 + 127.5, latent


class TinyDecoder(nn.Module):
    def __init__(self, weights: Any, patch: int) -> None:
        super().__init__()
        self.weights, self.patch = weights, patch

    def forward(self, latent: Tensor, before: Any) -> tuple[Tensor, Any]:
        def conv(name: object, x: Tensor) -> Tensor:
            return dense(getattr(self.weights, str(name)), x)

        batch = len(latent)
        kept: list[Tensor] = []
        x = conv(1, 3 * torch.tanh(latent.permute(0, 3, 1, 2) / 3)).relu()
        for first in (3, 9, 15):
            for index in range(first, first + 3):
                frames = x.permute(0, 2, 3, 1).unflatten(0, (batch, -1))
                last = torch.zeros_like(frames[:, :1]) if before is None else before[len(kept)]
                kept.append(frames[:, -1:].clone())
                y = torch.cat([frames, torch.cat([last, frames[:, :-1]], 1)], -1)
                y = conv(f"{index}_conv_0", y.flatten(0, 1).permute(0, 3, 1, 2)).relu()
                x = (x + conv(f"{index}_conv_4", conv(f"{index}_conv_2", y).relu())).relu()
            x = conv(f"{first + 4}_conv", x).reshape(-1, *x.shape[1:])
            x = x.contiguous(memory_format=torch.channels_last)
            x = conv(first + 5, F.interpolate(x, scale_factor=2))
        video = F.pixel_shuffle(conv(22, x.relu()), self.patch).permute(0, 2, 3, 1)
        return video.unflatten(0, (batch, -1)).float() * 255, kept


class Student(nn.Module):
    def __init__(self, settings: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self.spec = spec = SimpleNamespace(**settings["model"], **settings["context"])
        self.dit, dtype = as_modules(tensors, "dit"), getattr(torch, settings["dtype"])
        self.blocks = [getattr(self.dit.blocks, str(index)) for index in range(spec.layers)]
        decoder, stride = as_modules(tensors, "decoder"), settings["codec"]["stride"]
        taehv = settings["codec"]["kind"] != "block"
        self.decoder = (
            TinyDecoder(decoder.to(dtype), stride // 8) if taehv else BlockDecoder(decoder, stride)
        )
        # Bound text comes in pairs: a name gives the key, and its action the value.
        self.tokens_per_text_key = 2 if settings["text"]["scope"] == "bound" else 1
        steps, shift = settings["sampling"]["student_steps"], settings["sampling"]["shift"]
        uniform = [1 - step / steps for step in range(steps)]
        self.levels = [shift * u / (1 + (shift - 1) * u) for u in uniform]

        batch, height, width, _ = tensors["first"].shape
        self.cell = spec.patch_height or spec.patch, spec.patch
        grid, head_dim = (height // self.cell[0], width // spec.patch), spec.width // spec.heads
        self.slots = spec.sink + spec.recent + 1
        shape = batch, spec.heads, self.slots, math.prod(grid), head_dim
        self.raw, self.keys, self.values = (
            [torch.zeros(shape, dtype=dtype) for _ in self.blocks] for _ in range(3)
        )
        for cache in itertools.chain(self.raw, self.keys, self.values):
            torch._dynamo.mark_static_address(cache)  # Or CUDA graphs would copy it in.
        pairs = head_dim // 2 - 2 * (head_dim // 6), head_dim // 6, head_dim // 6
        places = torch.cartesian_prod(*map(torch.arange, (spec.cap + 1, *grid))).double()
        rates = [spec.rope_theta ** -(torch.arange(count).double() / count) for count in pairs]
        angles = torch.cat([places[:, [axis]] * rate for axis, rate in enumerate(rates)], 1)
        self.turns = (
            torch.stack([angles.cos(), angles.sin()], -1).float().unflatten(0, (spec.cap + 1, -1))
        )
        half = spec.time_features // 2
        rates = (10_000.0 ** -(torch.arange(half).double() / half)).float()
        angles, dit = 1000 * torch.tensor([0.0, *self.levels])[:, None] * rates, self.dit
        moment = dit.time_out(F.silu(dit.time_in(torch.cat([angles.cos(), angles.sin()], 1))))
        modulation = dit.modulation(F.silu(moment)).unflatten(1, (6, 1, -1)).transpose(0, 1)
        # Each has an axis over level 0, at which a frame is committed, and then the steps' levels.
        self.modulations = [modulation + b.modulation[:, None, None] for b in self.blocks]
        self.head_modulation = dit.head_modulation[:, None] + moment

    def heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.spec.heads, -1)).transpose(1, 2)

    def attend(self, *inputs: Any) -> Tensor:
        return F.scaled_dot_product_attention(*inputs).transpose(1, 2).flatten(2)

    def read(self, cond: Tensor) -> list[tuple[Tensor, Tensor, Tensor | None]]:
        per_key, bias, layers = self.tokens_per_text_key, None, []
        missing = (self.spec.text_length - cond.shape[1]) // per_key
        text = mlp(self.dit.text_in, F.pad(cond, (0, 0, 0, per_key * (missing > 0))))
        if missing > 0:
            key_count = cond.shape[1] // per_key
            bias = F.pad(text.new_zeros(1, key_count), (0, 1), value=math.log(missing))
        for block in self.blocks:
            keys, values = block.cross_attention.fused(text).chunk(2, -1)
            keys, values = keys[:, ::per_key], values[:, per_key - 1 :: per_key]
            keys = rms(block.cross_attention.key_norm, keys)
            layers.append((self.heads(keys), self.heads(values), bias))
        return layers

    def visit(self, index: int, key: Tensor, value: Tensor, turn: Tensor, slot: Tensor) -> None:
        self.keys[index].index_copy_(2, slot, rotate(key, turn)[:, :, None])
        self.values[index].index_copy_(2, slot, value[:, :, None])

    def run(self, latents: Tensor, step: int, text: Any, visits: Any, turns: Tensor | None) -> Any:
        """The velocity of the last of `latents`. A frame before that one is committed."""
        dit, (rows, columns) = self.dit, self.cell
        batch, frames, height, width, channels = latents.shape
        grid, level, latent = (
            (batch, height // rows, width // columns),
            self.levels[step],
            latents[:, -1],
        )
        x = latents.view(batch, frames, grid[1], rows, grid[2], -1).transpose(3, 4).flatten(4)
        x = dit.patch_in(x.flatten(2, 3))
        for index, block in enumerate(self.blocks):
            outputs = 1 if index == len(self.blocks) - 1 else frames
            shift, scale = self.modulations[index][:2, step + 2 - frames : step + 2]
            gate, ffn_shift, ffn_scale, ffn_gate = self.modulations[index][
                2:, step + 2 - outputs : step + 2
            ]
            layer, mixed = block.self_attention, []
            query, keys, values = dense(layer.fused, modulated(x, shift, scale)).chunk(3, -1)
            query, keys = rms(layer.query_norm, query[:, -outputs:]), rms(layer.key_norm, keys)
            for frame, (turn, slot, seen) in enumerate(visits, -frames):
                key = self.heads(keys[:, frame])
                if frame == -2:
                    self.raw[index].index_copy_(2, slot, key[:, :, None])
                elif turns is not None:
                    self.keys[index].copy_(rotate(self.raw[index], turns))
                self.visit(index, key, self.heads(values[:, frame]), turn, slot)
                if -frame <= outputs:
                    past = (c[index][:, :, :seen].flatten(2, 3) for c in (self.keys, self.values))
                    mixed.append(self.attend(rotate(self.heads(query[:, frame]), turn), *past))
            x = torch.addcmul(x[:, -outputs:], gate, layer.out(torch.stack(mixed, 1)))
            layer, norm = block.cross_attention, block.cross_norm
            normed = F.layer_norm(x[:, -1], x.shape[-1:], norm.scale, norm.bias, EPSILON)
            query = self.heads(rms(layer.query_norm, dense(layer.query, normed)))
            x[:, -1] += layer.out(self.attend(query, *text[index]))
            x = torch.addcmul(x, ffn_gate, mlp(block.ffn, modulated(x, ffn_shift, ffn_scale)))
        x = dit.head(modulated(x[:, -1], *self.head_modulation[:, step + 1]))
        guess = x.view(*grid, rows, columns * channels).transpose(2, 3).reshape(latent.shape)
        if not self.spec.guess_spread:
            return guess
        signal = (1 - level) * self.spec.guess_spread**2
        gain = (level - signal) / ((1 - level) * signal + level**2)
        return gain * (latent - (1 - level) * guess) - guess

    def forward(
        self, text: Any, newest: Tensor, noise: Tensor, places: Tensor, seen: Any, before: Any
    ) -> Any:
        """`places` is each slot's position, and then two frames' positions and their slots."""
        own, slots = places[-4:-2].split(1), places[-2:].split(1)
        visits = list(zip((self.turns[each] for each in own), slots, seen, strict=True))
        both = torch.stack([newest, noise[0]], 1)
        latent = noise[0] - self.run(both, 0, text, visits, self.turns[places[:-4]])
        for step, level in enumerate(self.levels[1:], 1):
            noisy = torch.lerp(latent, noise[step], level)
            latent = noisy - level * self.run(noisy[:, None], step, text, visits[1:], None)
        video, kept = self.decoder(latent, before)
        return latent, video.clamp(0, 255).round().byte(), kept


class Session:
    def __init__(self, settings: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.student = student = Student(settings, tensors)
        # The fastest settings that PyTorch has for inference on each device.
        cuda = settings["device"] == "cuda"
        self.options = {"freezing": True, "triton.cudagraphs" if cuda else "cpp_wrapper": True}
        compiled = torch.compile(student, fullgraph=True, dynamic=False, options=self.options)
        self.modes = {"eager": student, "compiled": compiled}
        self.texts, self.device = (
            itertools.cycle(map(student.read, tensors["conds"])),
            settings["device"],
        )
        self.frames, self.now, self.newest = [0] * student.slots, 1, tensors["first"]
        self.kept = student.decoder(tensors["first"], None)[1]

    def step(self, mode: str, noise: Tensor) -> tuple[Tensor, Tensor]:
        cap, slots, now = self.student.spec.cap, self.student.slots, self.now
        both = now - 1, now
        written = [frame and 1 + (frame - 1) % (slots - 1) for frame in both]
        self.frames[written[1]], self.now = now, now + 1
        places = [max(0, frame - max(0, now - cap)) for frame in self.frames]
        places += [min(frame, cap) for frame in both] + written
        inputs = next(self.texts), self.newest, noise, torch.tensor(places, device=self.device)
        seen = tuple(min(frame + 1, slots) for frame in both)
        latent, pixels, kept = self.modes[mode](*inputs, seen, self.kept)
        # A CUDA graph overwrites its outputs on the next call.
        self.kept = [each.clone() for each in kept] if isinstance(kept, list) else kept.clone()
        self.newest = latent.clone()
        return latent, pixels.cpu()


def serve(folder: Path) -> None:
    # Whatever PyTorch or its compiler prints must not pass for an answer.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    settings = json.loads((folder / "settings.json").read_text())
    device = settings["device"]
    tensors = safetensors.torch.load_file(folder / "inputs.safetensors", device)
    with torch.device(device):
        session, noise = Session(settings, tensors), tensors["noise"]
    del tensors
    answer: Any
    for request in map(json.loads, sys.stdin):
        if "check" in request:
            made = [
                [x.cpu().clone() for x in session.step(*pair)]
                for pair in zip(request["check"], noise, strict=True)
            ]
            outputs = dict(
                zip(("latents", "pixels"), map(torch.stack, zip(*made, strict=True)), strict=True)
            )
            safetensors.torch.save_file(
                {k: v.contiguous() for k, v in outputs.items()}, folder / "outputs.safetensors"
            )
            threads = torch.get_num_threads()
            answer = {"torch": torch.__version__, "threads": threads, "compiler": session.options}
        else:
            marks = []
            for _ in range(1 + request["frames"]):
                session.step(request["time"], torch.randn_like(noise[0]))
                marks.append(time.perf_counter())
            answer = [1000 * (later - earlier) for earlier, later in itertools.pairwise(marks)]
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    with torch.no_grad():
        serve(Path(sys.argv[1]))
