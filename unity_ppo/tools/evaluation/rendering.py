"""Renders a Gymnasium environment to a window or to a video file."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from unity_ppo import atomic
from unity_ppo.envs.gym.vector_adapter import find_environment
from unity_ppo.errors import InputError

_INSTALL_HINT = 'Install the extra `video`: ".[video]" from the repository root.'


@contextmanager
def open_rendered_env(gym_id: str, video_path: Path | None) -> Iterator[gymnasium.Env]:
    """Yield an in-process environment that renders to `video_path`, or to a window if None."""
    env_spec, mode = find_environment(gym_id), "rgb_array" if video_path else "human"
    if env_spec.entry_point is None:
        raise InputError(f"{gym_id} cannot be rendered: it is registered without an entry_point.")
    with closing(gymnasium.make(env_spec)) as probe_env:
        if mode not in probe_env.metadata.get("render_modes", ()):
            raise InputError(f"{gym_id} cannot be rendered: it has no render mode `{mode}`.")
    # Without a display, GLFW would abort the process.
    has_display = sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY"} & set(os.environ)
    if not (video_path or has_display):
        raise InputError("--watch requires DISPLAY or WAYLAND_DISPLAY to be set. Use --video.")
    fps = probe_env.metadata.get("render_fps") or 30
    with ExitStack() as stack:
        env = stack.enter_context(closing(gymnasium.make(env_spec, render_mode=mode)))
        try:
            env.reset()
            frame = np.asarray(env.render())
        except gymnasium.error.DependencyNotInstalled:
            raise InputError(f"{gym_id} requires a rendering library. {_INSTALL_HINT}") from None
        except Exception as error:  # Graphics libraries share no exception type.
            hint = "Without a display, MuJoCo requires MUJOCO_GL=egl or MUJOCO_GL=osmesa."
            raise InputError(f"{gym_id} failed to render: {error}. {hint}") from None
        if video_path:
            temporary_path = stack.enter_context(atomic.replace_atomically(video_path))
            writer = _open_video_writer(temporary_path, frame.shape[1::-1], fps)
            env = _VideoRecorder(env, stack.enter_context(closing(writer)))
        yield env if video_path else _FrameRateLimiter(env, fps)


def _open_video_writer(path: Path, frame_size: tuple[int, ...], fps: float) -> Any:
    try:
        from imageio_ffmpeg import write_frames
    except ImportError:
        raise InputError(f"--video requires imageio-ffmpeg. {_INSTALL_HINT}") from None
    options = {"macro_block_size": 2, "ffmpeg_log_level": "error", "output_params": ["-f", "mp4"]}
    writer = write_frames(str(path.absolute()), frame_size, fps=fps, **options)
    writer.send(None)
    return writer


class _VideoRecorder(gymnasium.Wrapper):
    """Streams frames to `writer`, whereas Gymnasium's RecordVideo keeps all frames in memory."""

    def __init__(self, env: gymnasium.Env, writer: Any) -> None:
        super().__init__(env)
        self._writer = writer

    def step(self, action: Any) -> Any:
        step_result = self.env.step(action)
        self._writer.send(np.ascontiguousarray(self.env.render()))
        return step_result


class _FrameRateLimiter(gymnasium.Wrapper):
    """Limits steps to `fps` per second, because some environments render faster than real time."""

    def __init__(self, env: gymnasium.Env, fps: float) -> None:
        super().__init__(env)
        self._period, self._deadline = 1 / fps, 0.0

    def step(self, action: Any) -> Any:
        current_time = time.monotonic()
        time.sleep(max(0, self._deadline - current_time))
        self._deadline = max(self._deadline, current_time) + self._period
        return self.env.step(action)
