import compileall
import contextlib
import gc
import os
import tempfile

import pytest


def pytest_configure(config):
    if config.getoption("markexpr") != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # The other tests are about CPU ranks, on any machine.
    cache = tempfile.TemporaryDirectory()
    config.add_cleanup(cache.cleanup)
    os.environ["XDG_CACHE_HOME"] = cache.name
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["OMP_NUM_THREADS"] = "1"  # The order of sums depends on the thread count.
    # Where Python writes no bytecode, each of the many new interpreters would compile the package again.
    compileall.compile_dir(config.rootpath / "trainer", quiet=2)
    # There are more ranks than cores, and collectives are faster without preemption. Not every system offers that.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_finish():
    gc.freeze()  # The imports stay for good, and each collection would spend half a second on them.


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Each test works in an empty folder, so relative paths are safe."""
    monkeypatch.chdir(tmp_path)
