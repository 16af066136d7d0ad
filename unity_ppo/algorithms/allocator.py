"""Configures glibc's allocator for the large temporary tensors of gradient steps."""

import ctypes
import platform

# These parameter numbers are from malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MAX_RETAINED_BYTES = 512 << 20
# This is glibc's upper limit. A larger block, such as a camera rollout, is unmapped when freed.
_MAX_HEAP_BLOCK_BYTES = 32 << 20


def retain_freed_memory() -> None:
    """Keep freed heap memory in this process, so that each step need not fault it in again."""
    if platform.system() == "Linux" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _MAX_HEAP_BLOCK_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _MAX_RETAINED_BYTES)
