"""Measures how long `prepare` takes to decode and scale a video for a config, without the codec.

python scripts/measure_video_decoding.py VIDEO [CONFIG]
"""

import functools
import resource
import sys
import time
from pathlib import Path

from incantation_jax.core.clock import FPS
from incantation_jax.core.config import frame_sizes, load_config, settings_of
from incantation_jax.data import sources
from incantation_jax.media import video
from incantation_jax.media.timeline import Recording


def main() -> None:
    path, config_name = Path(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else "wan5b"
    sizes = frame_sizes(settings_of(load_config(config_name)))
    recording = Recording(path.name, {}, functools.partial(video.read_frames, path), video=path)
    cpu_start, wall_start = time.process_time(), time.perf_counter()
    streams = sources.open_frame_streams(recording, sizes)
    video_seconds = sum(1 for _ in zip(*streams, strict=True)) / FPS
    cpu_seconds, wall_seconds = time.process_time() - cpu_start, time.perf_counter() - wall_start
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(
        f"{path.name}, {video_seconds:.1f} s, to {sizes}: {cpu_seconds / video_seconds:.3f} CPU s "
        f"and {wall_seconds / video_seconds:.3f} wall s per second of video, "
        f"{peak_bytes / 1e6:,.0f} MB peak RSS"
    )


if __name__ == "__main__":
    main()
