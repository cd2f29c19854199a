"""Every setting, with its type, default, range and meaning. docs/settings.md is made from these.

The defaults are the paper's or Wan's, where they give one.
"""

from typing import Literal

from incantation_jax.core.section import (
    Count,
    CountOrZero,
    Name,
    Pairs,
    Positive,
    PositiveOrZero,
    Section,
    Share,
    Size,
    setting,
)


class DataSettings(Section):
    world: Name = setting("", "The world to play when there is no manifest, or `module:object`")
    episodes: Count = setting(1000, "How many episodes of that world to make")
    episode_seconds: Count = setting(8, "The length of each")
    height: Size = setting(480, "In pixels: a multiple of `codec.stride` times `model.patch`")
    width: Size = setting(832, "In pixels, and a multiple of the same")
    held_out: Share = setting(0.05, "The share of recordings that is kept out of training")
    entity_names: Pairs = setting(
        (("person_1", "Player"), ("boss_1", "Boss")), "Renames a manifest's participants"
    )
    neutral: Name = setting(
        "Standing", "What an entity without orders does, if the labels have it in any letter case"
    )
    early_share: Share = setting(0.1, "The share of examples from the starts of recordings")
    extras: Share = setting(0.0, "The share of episodes with a fighter of random body")
    recoloured: Share = setting(0.0, "The share whose fighters are recoloured and stretched")
    alone: Share = setting(0.0, "The share with one entity")
    crowded: Share = setting(0.0, "The share with one more entity than the world's leads")
    balanced: Share = setting(0.0, "The share that favours the actions which few of the cast do")


class LoaderSettings(Section):
    in_memory: bool = setting(False, "Keeps shards in memory once they are read")


class PretrainedSettings(Section):
    folder: Name = setting("", "Weights from `convert` to start from")
    source: Name = setting("", "A folder or hub id to convert, if `pretrained.folder` is not there")
    model: Name = setting("", "A model folder, or a shipped model, to fine-tune")


class AdapterSettings(Section):
    rank: CountOrZero = setting(
        0, "Above zero, the pretrained weights stay frozen, and LoRA of this rank learns", le=4096
    )


class BlockCodecSettings(Section):
    hidden: Size = setting(512, "The width of the block codec's decoder")
    encoder: CountOrZero = setting(
        0, "The width of its learnt encoder. With zero, the encoder is only a projection", lt=2**31
    )
    steps: Count = setting(1200, "The steps of their training")
    decoder_steps: CountOrZero = setting(
        0, "Further steps for the decoder alone, on video without extras or recolouring"
    )
    batch: Count = setting(1536, "The blocks in each step")
    examples: Count = setting(300_000, "The blocks that the codec is fitted to")
    steadiness: PositiveOrZero = setting(0.0, "The weight of its loss on flicker between frames")


class VaeSettings(Section):
    width: Size = setting(160, "The base width of the encoder of Wan's VAE")
    decoder_width: Size = setting(256, "The base width of its decoder")
    multipliers: tuple[Size, ...] = setting((1, 2, 4, 4), "Its width at each level", min_length=1)
    depth: Size = setting(2, "Its residual blocks at each level")
    residual: bool = setting(True, "Whether its levels have shortcuts, as Wan 2.2's do")


class CodecSettings(Section):
    kind: Literal["block", "wan", "taehv"] = setting(
        "block", "One fitted to the data, Wan's VAE, or the pretrained TAEHV"
    )
    stride: Size = setting(16, "The pixels along a latent's side")
    channels: Size = setting(48, "The values of a latent")
    taehv_path: Name = setting("", "A local TAEHV `.safetensors` file, in place of the download")
    block: BlockCodecSettings = BlockCodecSettings()
    wan: VaeSettings = VaeSettings()


class TextSettings(Section):
    conditioner: str = setting(
        "language",
        "Or `action_id`, `action_id_frozen`, `action_id_trainable` or `module:object`",
    )
    encoder: Name = setting(
        "google/flan-t5-small", "A hub id or a folder. Empty means that in `pretrained.folder`"
    )
    scope: Literal["prompt", "sentence", "bound"] = setting(
        "prompt", "Encodes the whole prompt, each sentence alone, or names and phrases apart"
    )
    tokens: Size = setting(128, "The longest prompt")
    standardize: bool = setting(False, "Centres and scales the features over the training prompts")
    wordings: Pairs = setting((), "Pairs of an action and another phrase for it")
    reworded: Share = setting(0.0, "The share of training sentences that use such a phrase")


class ModelSettings(Section):
    width: Size = setting(3072, "The features of a token")
    ffn: Size = setting(14336, "The hidden features of a feed-forward layer")
    heads: Size = setting(24, "Attention heads")
    layers: Size = setting(30, "Transformer blocks")
    patch: Size = setting(2, "The latents along a token's side")
    patch_height: CountOrZero = setting(
        0, "The latents along its height, if it is not square. Wan's is square", lt=2**31
    )
    time_features: Size = setting(256, "The size of the embedding of the noise level")
    text_dim: Size = setting(512, "The width of the text encoder")
    text_length: Size = setting(512, "The length to which text is padded")
    rope_theta: Positive = setting(10_000.0, "The base of the rotary positions")
    guess_spread: PositiveOrZero = setting(
        0.0, "Above zero, the network guesses the clean frame, to within this deviation"
    )
    remat: Literal["none", "dots", "full", "auto"] = setting(
        "full",
        "What the backward pass recomputes: nothing, all but products, all, or the least that fits",
    )
    unroll: bool = setting(False, "Trains with unrolled layers: slow to compile, quick on a CPU")


class ContextSettings(Section):
    sink: Size = setting(1, "The first frames that every frame sees. It must be 1")
    recent: Size = setting(7, "The frames before it that a frame sees")
    cap: Size = setting(16, "The largest temporal position. It must exceed `context.recent`")


class AblationSettings(Section):
    history: Literal["bidirectional", "causal"] = setting(
        "bidirectional", "How the teacher's history attends to itself"
    )
    text_on: Literal["target", "all"] = setting("target", "The teacher's frames that read the text")
    keys: Literal["raw", "rotated"] = setting(
        "raw", "With `rotated`, a cached frame keeps the position at which it was made"
    )


class SamplingSettings(Section):
    shift: Positive = setting(5.0, "Bends the levels of sampling and of DMD towards high noise")
    student_steps: Count = setting(2, "The student's denoising steps", le=100_000)
    teacher_steps: Count = setting(50, "The teacher's denoising steps", le=100_000)
    guidance: Positive = setting(4.0, "The teacher's, in sampling and distillation. 1 is none")
    precision: Literal["auto", "float32", "bf16", "fp8", "int8"] = setting(
        "auto", "The type of the large products in sampling. It never reaches training"
    )
    chips: CountOrZero = setting(0, "How many chips share a session. Zero chooses")
    decoder: Literal["auto", "taehv", "taehv_super", "wan"] = setting(
        "auto", "The streaming decoder. `auto` is TAEHV for a Wan model, and else the codec's own"
    )


class EngineSettings(Section):
    attention: Literal["auto", "xla", "cudnn", "splash"] = setting("auto", "The attention kernel")
    tile: CountOrZero = setting(
        0, "Tokens are padded to a multiple of this. Zero is 16, or 1 on a CPU", le=512
    )
    products: Literal["cublas", "triton"] = setting(
        "cublas", "On a GPU. With `triton`, XLA times Triton against cuBLASLt for each product"
    )
    command_buffers: bool = setting(True, "On a GPU, launches a frame as one CUDA graph")


class StateSettings(Section):
    observer: Name = setting(
        "", "Reads hits from each step's frames: `learnt`, which `train` makes, or `module:object`"
    )
    observer_steps: Count = setting(800, "The steps of the learnt observer's training")
    tracker: Name = setting("", "A `module:object` that counts hits, in place of ours")
    policy: Name = setting("", "A `module:object` that overrules orders, in place of ours")
    fallen: str = setting("Collapse", "What our policy has a fighter do without hit points")


class WindowSettings(Section):
    shift: Positive = setting(5.0, "Bends the levels at which `teacher` and `ode_init` train")
    history_noise: PositiveOrZero = setting(0.0, "The largest deviation of noise on the history")
    history_fade: Share = setting(0.0, "The share of examples whose history partly fades")
    history_drift: Share = setting(0.0, "The share whose recent frames are tinted and dimmed")
    sink_slide: Share = setting(0.0, "The share whose sink slides sideways")
    text_noise: PositiveOrZero = setting(0.0, "The largest deviation of noise on language features")
    augmentations: tuple[str, ...] = setting((), "Further ones, each as `module:object`")


class OptimizerSettings(Section):
    name: Literal["adamw", "muon"] = setting("adamw", "The optimiser")
    rate: Positive = setting(1e-5, "The learning rate")
    warmup: CountOrZero = setting(0, "The steps over which it rises")
    cooldown: Share = setting(0.0, "The final share of the steps over which it falls to zero")
    beta1: Share = setting(0.9, "The decay of the mean gradient")
    beta2: Share = setting(0.999, "The decay of its square")
    weight_decay: PositiveOrZero = setting(0.01, "Applies to matrices alone")
    clip: Positive = setting(1.0, "The largest global norm of a gradient")


class StageSettings(Section):
    stage: Name = setting("", "A `module:object` that takes the built-in stage's place")
    steps: Count = setting(1000, "Its steps")
    batch: Count = setting(128, "The examples of a step, over all devices")
    microbatches: Count = setting(1, "The fewest parts of a batch to run in turn, to save memory")
    optimizer: OptimizerSettings = OptimizerSettings(rate=5e-6)


class WindowStageSettings(StageSettings):
    noisings: Count = setting(1, "The noisy copies of a target that share its history", le=64)


class LowResolutionSettings(Section):
    steps: CountOrZero = setting(0, "The teacher's first steps, at this smaller size")
    height: Size = setting(256, "In pixels")
    width: Size = setting(448, "In pixels")
    rate: Positive = setting(2e-5, "The learning rate of those steps")


class TeacherSettings(WindowStageSettings):
    low_resolution: LowResolutionSettings = LowResolutionSettings()
    prompt_dropout: Share = setting(0.1, "The share of prompts left empty, which guidance needs")


class SelfForcingSettings(StageSettings):
    frames: Count = setting(20, "The latent frames of a rollout. It must exceed `context.cap`")
    scored_frames: CountOrZero = setting(0, "How many of those are scored, at random. Zero is all")
    critic_steps: Count = setting(5, "The critic's updates for each of the student's")
    ema: Share = setting(0.99, "The decay of the student's moving average")
    critic_optimizer: OptimizerSettings = OptimizerSettings(rate=4e-7, beta1=0.0, clip=10.0)


class MeshSettings(Section):
    fsdp: CountOrZero = setting(
        0, "Devices that share one copy of the state. Zero is a slice or node"
    )
    min_size: CountOrZero = setting(2**16, "Arrays of fewer values are not sharded")
    cpu_bf16: bool = setting(False, "Trains with bfloat16 products on a CPU too")


class LogSettings(Section):
    every: Count = setting(10, "The steps between rows of metrics")
    checkpoint_every: Count = setting(500, "The steps between checkpoints")
    checkpoints_kept: Count = setting(2, "How many of the newest are kept, beside the best")
    held_out_windows: CountOrZero = setting(
        256, "The windows whose loss is logged with each checkpoint and each sample"
    )
    sample_every: CountOrZero = setting(1000, "The steps between sample videos. Zero makes none")
    sample_seconds: Count = setting(4, "The length of those")
    profile_from: Count = setting(10, "The first step of each stage to profile")
    profile_steps: CountOrZero = setting(0, "How many steps to profile")


class EvaluationSettings(Section):
    judge: Name = setting("", "A `module:object` that reads actions, in place of the world's judge")
    starts: Count = setting(5, "The first frames from which each seen action is tried")
    seeds: Count = setting(4, "The trials from each of those")
    trials: Count = setting(100, "The fewest trials on each other axis")
    long_seconds: CountOrZero = setting(60, "The random play before the long trials")
    trajectories: CountOrZero = setting(100, "The held-out clips to follow")
    trajectory_seconds: Count = setting(10, "The length of each")
    horizon_seconds: CountOrZero = setting(120, "The length of the long rollouts")
    episodes: Count = setting(4, "How many of those there are")


class Settings(Section):
    """A whole config, as the package reads it."""

    seed: CountOrZero = setting(
        0, "Decides the split, the weights, each batch and its noise", lt=2**32
    )
    data: DataSettings = DataSettings()
    loader: LoaderSettings = LoaderSettings()
    pretrained: PretrainedSettings = PretrainedSettings()
    adapters: AdapterSettings = AdapterSettings()
    codec: CodecSettings = CodecSettings()
    text: TextSettings = TextSettings()
    model: ModelSettings = ModelSettings()
    context: ContextSettings = ContextSettings()
    ablation: AblationSettings = AblationSettings()
    sampling: SamplingSettings = SamplingSettings()
    engine: EngineSettings = EngineSettings()
    state: StateSettings = StateSettings()
    windows: WindowSettings = WindowSettings()
    teacher: TeacherSettings = TeacherSettings(
        steps=50_000, batch=64, optimizer=OptimizerSettings()
    )
    ode_init: WindowStageSettings = WindowStageSettings()
    self_forcing: SelfForcingSettings = SelfForcingSettings(
        steps=15_000, batch=64, optimizer=OptimizerSettings(rate=2e-6, beta1=0.0, clip=10.0)
    )
    mesh: MeshSettings = MeshSettings()
    log: LogSettings = LogSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
