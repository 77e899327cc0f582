"""Large temporaries under the allocator settings that Dask gives its workers."""

import os
import platform
import subprocess
import sys

import pytest

SCRIPT = """
import resource
import numpy as np
from skxai._utils.blocks import spare_memory

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(50):
        sum([np.ones(300_000) for _ in range(4)])
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

plain = faults()
with spare_memory():
    print(faults() / plain)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc's behaviour")
def test_temporaries_reuse_their_pages():
    env = os.environ | {"MALLOC_TRIM_THRESHOLD_": "65536"}
    assert float(subprocess.check_output([sys.executable, "-c", SCRIPT], env=env)) < 0.2
