import atexit
import compileall
import contextlib
import gc
import os
import tempfile

import pytest
from object_store import Bucket, s3_server

from trainer.core.spelling import as_command


def pytest_configure(config):
    if config.getoption("markexpr") != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # The other tests are about CPU ranks, on any machine.
    cache = tempfile.TemporaryDirectory()
    config.add_cleanup(cache.cleanup)
    os.environ["XDG_CACHE_HOME"] = cache.name
    os.environ["HF_HUB_OFFLINE"] = "1"
    # No S3 client may look for real credentials, or reach any server but one that a test has started.
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="dummy-id", AWS_SECRET_ACCESS_KEY="dummy-secret", AWS_DEFAULT_REGION="us-east-1"
    )
    os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_ENDPOINT_URL="http://127.0.0.1:9")
    os.environ["OMP_NUM_THREADS"] = "1"  # The order of sums depends on the thread count.
    # Where Python writes no bytecode, each of the many new interpreters would compile the package again.
    compileall.compile_dir(config.rootpath / "trainer", quiet=2)
    # There are more ranks than cores, and collectives are faster without preemption. Not every system offers that.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_finish():
    gc.freeze()  # The imports stay for good, and each collection would spend half a second on them.
    atexit.register(gc.unfreeze)  # Triton's extension would report them as leaks.


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Each test works in an empty folder, so relative paths are safe."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def s3_port():
    with s3_server() as port:
        yield port


@pytest.fixture
def bucket(s3_port, monkeypatch):
    """A new bucket, which this process reaches at once, and other processes when they are given its `env`."""
    with contextlib.closing(Bucket(s3_port)) as made:
        for name, value in made.env.items():
            monkeypatch.setenv(name, value)
        yield made


@pytest.fixture(autouse=True)
def messages_with_flags(request):
    """Tests look for a setting in a message by its flag. Those of test_messages.py see what a script sees."""
    with contextlib.nullcontext() if request.path.name == "test_messages.py" else as_command():
        yield
