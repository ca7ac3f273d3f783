"""Where a hit may end."""

from kvloom.prompt import Prompt


def last_stop(prompt: Prompt, position: int, step: int, whole_media: bool) -> int:
    """The last multiple of `step` up to `position`. Some models must compute each media item in one piece."""
    position -= position % step
    for item in reversed(prompt.media if whole_media else ()):
        if item.offset < position < item.end:
            position = item.offset - item.offset % step
    return position
