import subprocess
import sys

import pytest

import tiny
from fake import Fake

pytest.register_assert_rewrite("rollyard.engines.contract")


@pytest.fixture
def fake():
    """Makes replicas, and ends them after the test."""
    made = []

    def make(*dialect, **settings):
        made.append(Fake(*dialect, **settings))
        return made[-1]

    yield make
    for replica in made:
        replica.close()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "tiny"
    tiny.save_tokenizer(folder)
    return tiny.save_model(folder)


@pytest.fixture(scope="session")
def tokenizer(model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model)


@pytest.fixture
def cli(tmp_path):
    """Runs the real command in the test's folder; `cli.start` does not wait for it."""

    def start(*words, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        return subprocess.Popen([sys.executable, "-m", "rollyard", *map(str, words)], cwd=tmp_path, text=True, **pipes)

    def run(*words, status=0, **options):
        process = start(*words, **options)
        stdout, stderr = process.communicate()
        assert process.returncode == status and "Traceback" not in stderr, stdout + stderr
        return stdout + stderr

    run.start = start
    return run
