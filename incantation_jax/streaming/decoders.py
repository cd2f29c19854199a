"""Selects the decoder with which a model streams: its codec's own, or a TAEHV decoder."""

import logging
from collections.abc import Collection

import jax
from jax.typing import DTypeLike

from incantation_jax.codecs import taehv, taehv_weights
from incantation_jax.codecs.codec import Codec
from incantation_jax.codecs.taehv import TaehvCodec, WithTaehvDecoder
from incantation_jax.core.errors import UserError
from incantation_jax.core.paths import local_path
from incantation_jax.core.settings import CodecSettings, Settings
from incantation_jax.runtime.downloads import DownloadError

TAEHV_DECODERS = ("taehv", "taehv_super")
_log = logging.getLogger(__name__)


def _get_taehv_name(params: taehv.Params) -> str:
    return TAEHV_DECODERS[taehv.is_super_decoder(params)]


def get_decoder_name(codec: Codec, settings: CodecSettings) -> str:
    """Returns "block", "wan", "taehv" or "taehv_super"."""
    if isinstance(codec, TaehvCodec | WithTaehvDecoder):
        return _get_taehv_name(codec.decoder_params)
    return settings.kind


def infer_decoder_name(cached_layers: Collection[str], settings: CodecSettings) -> str:
    """Identifies the decoder of a saved session by the layers in its convolution cache."""
    for name, layer in zip(TAEHV_DECODERS, ("4", "1"), strict=True):  # Each caches only its own.
        if layer in cached_layers:
            return name
    return settings.kind


def resolve_decoder_name(config: Settings) -> str:
    """Resolves `sampling.decoder` from the settings alone. TAEHV is preferred to Wan's VAE."""
    codec, name = config.codec, config.sampling.decoder
    if name != "auto":
        return name
    has_taehv = codec.taehv_path or taehv_weights.find_published_name(codec)
    return "taehv" if codec.kind == "wan" and has_taehv else codec.kind


def get_base_codec(codec: Codec) -> Codec:
    return codec.base if isinstance(codec, WithTaehvDecoder) else codec


def replace_decoder(codec: Codec, settings: CodecSettings, name: str, dtype: DTypeLike) -> Codec:
    """Returns `codec` with the decoder `name`, from `codec.taehv_path` if that holds it."""
    base = get_base_codec(codec)
    if name == get_decoder_name(base, settings):
        return base
    if settings.kind == "block" or name not in TAEHV_DECODERS:
        raise UserError(f"The decoder {name!r} cannot decode codec.kind {settings.kind!r}.")
    params = _read_local_decoder(settings)
    if params is None or _get_taehv_name(params) != name:
        path = taehv_weights.download_file(settings, is_super=name == "taehv_super")
        params = taehv_weights.read_params(path, settings, ("decoder",))["decoder"]
    return WithTaehvDecoder(base, jax.device_put(params), dtype)


def _read_local_decoder(settings: CodecSettings) -> taehv.Params | None:
    if not settings.taehv_path:
        return None
    path = local_path(settings.taehv_path)
    return dict(taehv_weights.read_params(path, settings, ("decoder",))["decoder"])


def select_decoder(codec: Codec, config: Settings, dtype: DTypeLike) -> Codec:
    """Returns a model's stored `codec` with the decoder that `config` selects."""
    settings = config.codec
    if config.sampling.decoder != "auto":
        return replace_decoder(codec, settings, config.sampling.decoder, dtype)
    if params := _read_local_decoder(settings):
        is_stored = get_decoder_name(codec, settings) == _get_taehv_name(params)
        return codec if is_stored else WithTaehvDecoder(codec, jax.device_put(params), dtype)
    if settings.kind != "wan":
        return codec
    try:
        return replace_decoder(codec, settings, resolve_decoder_name(config), dtype)
    except DownloadError as error:
        _log.warning("Decoding with Wan's VAE, which is much slower than TAEHV. %s", error)
        return codec
