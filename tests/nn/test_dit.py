import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from support import assert_close, normal, random_params, relative_error

from incantation_jax.nn import attention
from incantation_jax.nn.kernels import KERNELS
from incantation_jax.runtime.target import Target
from incantation_jax.weights import build


def joint_pass(spec, params, latents, levels, positions, sees, cond):
    """All frames of one sample at once, under a mask between frames, with text on the last alone.

    Plain NumPy that shares no code with the model: complex rotation, and all the text padding.
    """
    params = jax.tree.map(lambda array: np.asarray(array, np.float64), params)
    frames, height, width, channels = latents.shape
    tall, wide = spec.patch_height or spec.patch, spec.patch
    rows, columns, size = height // tall, width // wide, spec.head_dim

    def dense(p, x):
        return x @ p["kernel"] + p["bias"]

    def norm(x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)

    def mlp(p, x):
        x = dense(p["up"], x)
        gelu = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
        return dense(p["down"], gelu)

    def attend(p, x, source, turn, mask):
        def heads(name, x):
            x = dense(p[name], x)
            if name != "value":
                x = x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * p[f"{name}_norm"]["scale"]
                x = (x.reshape(len(x), -1, size).view(complex) * turn).view(float)
            return x.reshape(len(x), -1, size)

        logits = np.einsum("qhd,khd->hqk", heads("query", x), heads("key", source)) / size**0.5
        weights = scipy.special.softmax(np.where(mask, logits, -np.inf), axis=-1)
        mixed = np.einsum("hqk,khd->qhd", weights, heads("value", source))
        return dense(p["out"], mixed.reshape(x.shape))

    frame, row, column = np.indices((frames, rows, columns)).reshape(3, -1)
    dims = (size - 4 * (size // 6), 2 * (size // 6), 2 * (size // 6))
    angles = [
        np.outer(place, spec.rope_theta ** -(np.arange(0, dim, 2) / dim))
        for place, dim in zip((positions[frame], row, column), dims, strict=True)
    ]
    turn = np.exp(1j * np.hstack(angles))[:, None]
    half = spec.time_features // 2
    phases = np.outer(1000 * levels[frame], 10_000 ** -(np.arange(half) / half))
    time = dense(params["time_in"], np.hstack([np.cos(phases), np.sin(phases)]))
    time = dense(params["time_out"], time * scipy.special.expit(time))
    shared = dense(params["modulation"], time * scipy.special.expit(time)).reshape(len(time), 6, -1)
    text = mlp(params["text_in"], np.pad(cond, ((0, spec.text_length - len(cond)), (0, 0))))

    patches = latents.reshape(frames, rows, tall, columns, wide, channels).swapaxes(2, 3)
    x = dense(params["patch_in"], patches.reshape(len(frame), -1))
    for layer in range(spec.layers):
        p = jax.tree.map(lambda array, layer=layer: array[layer], params["blocks"])
        m = (shared + p["modulation"]).swapaxes(0, 1)
        y = norm(x) * (1 + m[1]) + m[0]
        x = x + m[2] * attend(p["self_attention"], y, y, turn, sees[frame][:, frame])
        y = norm(x) * p["cross_norm"]["scale"] + p["cross_norm"]["bias"]
        x = x + (frame == frames - 1)[:, None] * attend(p["cross_attention"], y, text, 1, True)
        x = x + m[5] * mlp(p["ffn"], norm(x) * (1 + m[4]) + m[3])
    shift, scale = params["head_modulation"][:, None] + time
    x = dense(params["head"], norm(x) * (1 + scale) + shift)
    return (
        x.reshape(frames, rows, columns, tall, wide, channels)
        .swapaxes(2, 3)
        .reshape(latents.shape)[-1]
    )


def window_pass(backbone, params, history, now, causal=False, level=0.7):
    frames = backbone.context.window(now)
    past = backbone.encode_history(params, history, frames, now, causal=causal)
    text = backbone.read_text(params, normal(2, 1, 5, 16))
    return backbone.predict(params, normal(1, 1, 4, 6, 4), level, text, past, now)[0]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("now", "patch_height"), [(1, 0), (3, 4), (9, 0), (40, 1)])
def test_history_then_target_equals_a_joint_masked_pass(config, causal, now, patch_height):
    config.model.patch_height = patch_height
    config.context.update(recent=7, cap=16)
    backbone, params, history = (
        build.build_backbone(config),
        random_params(config),
        normal(0, 1, 8, 4, 6, 4),
    )
    frames = np.array([0, *range(max(1, now - 7), now + 1)])
    count = len(frames)
    sees = np.tri(count, dtype=bool)
    sees[:-1, :-1] |= not causal
    expected = joint_pass(
        backbone.dit.spec,
        params,
        np.concatenate([history[0, : count - 1], normal(1, 1, 4, 6, 4)]),
        0.7 * (frames == now),
        np.clip(frames - max(0, now - 16), 0, 16),
        sees,
        normal(2, 5, 16),
    )
    assert relative_error(window_pass(backbone, params, history, now, causal)[0], expected) < 1e-4


@pytest.mark.parametrize("kernel", ["xla", "cudnn"])
@pytest.mark.parametrize("lengths", [[[3], [8]], [[2, 6], [4, 4]]])
def test_keys_past_the_visible_prefix_change_nothing(kernel, lengths, monkeypatch):
    if kernel == "cudnn" and jax.default_backend() != "gpu":
        # Checks what we ask of the kernel, with JAX's own implementation standing in for it.
        real = jax.nn.dot_product_attention
        monkeypatch.setattr(
            jax.nn, "dot_product_attention", lambda *a, implementation, **k: real(*a, **k)
        )
    query, key, value = (normal(i, 2, 8, 2, 16).astype(jnp.bfloat16) for i in range(3))
    lengths = np.array(lengths)
    hidden = (np.arange(8) >= lengths.max(axis=1)[:, None])[..., None, None]
    garbage = [jnp.where(hidden, 1e4, x) for x in (key, value)]
    output = KERNELS[kernel](query, *garbage, jnp.asarray(lengths))
    for sample, row in np.ndindex(2, 8):
        seen = lengths[sample, row * lengths.shape[1] // 8]
        parts = query[sample, row : row + 1], key[sample, :seen], value[sample, :seen]
        expected = attention.attend(*(part[None].astype(jnp.float32) for part in parts))
        assert relative_error(output[sample, row], expected[0, 0]) < 2e-2


@pytest.mark.parametrize(("remat", "unroll"), [("full", False), ("dots", False), ("full", True)])
def test_rematerialising_and_unrolling_change_no_gradient(config, remat, unroll):
    def gradient(**switches):
        config.model.update(switches)
        backbone, history = build.build_backbone(config), normal(0, 1, 3, 4, 6, 4)
        return jax.jit(jax.grad(lambda p: jnp.mean(window_pass(backbone, p, history, 9) ** 2)))(
            params
        )

    params = random_params(config)
    assert_close(gradient(remat=remat, unroll=unroll), gradient(remat="none", unroll=False))


def test_bf16_products_on_a_cpu_give_gradients_near_float32(config):
    def gradient(narrow):
        config.mesh.cpu_bf16 = narrow
        backbone, history = build.training_backbone(config, Target()), normal(0, 1, 3, 4, 6, 4)
        step = jax.jit(jax.grad(lambda p: jnp.mean(window_pass(backbone, p, history, 9) ** 2)))
        return step(params)["blocks"]["ffn"]

    params = random_params(config)
    for rounded, exact in zip(*map(jax.tree.leaves, map(gradient, (True, False))), strict=True):
        assert rounded.dtype == np.float32
        assert 1e-4 < relative_error(rounded, exact) < 3e-2


def test_bf16_tells_close_times_apart_and_stays_near_float32(config):
    exact, params = build.build_backbone(config), random_params(config)
    half = build.build_backbone(config, Target(dtype=jnp.dtype(jnp.bfloat16)))
    history = normal(0, 1, 3, 4, 6, 4)
    outputs = [window_pass(half, params, history, 9, level=time / 1000) for time in (936, 937.5)]
    assert relative_error(outputs[0], outputs[1]) > 0.05
    assert relative_error(outputs[1], window_pass(exact, params, history, 9, level=0.9375)) < 2e-2


@pytest.mark.parametrize("tokens", [0, 3, 127, 128])
def test_a_prompt_of_any_length_reads_as_with_all_of_its_padding(config, tokens):
    backbone, params = build.build_backbone(config), random_params(config)
    latent, cond = normal(1, 1, 4, 6, 4), normal(2, tokens, 16)
    one = np.ones((1, 1), bool)
    expected = joint_pass(
        backbone.dit.spec, params, np.asarray(latent), np.array([0.7]), np.zeros(1), one, cond
    )
    text = backbone.read_text(params, cond[None])
    assert (
        relative_error(backbone.predict(params, latent, 0.7, text, None, 0)[0][0], expected) < 1e-4
    )
