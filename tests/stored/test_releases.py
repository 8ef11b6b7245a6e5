"""What a release stored opens whole in this code. The release is run from the git history."""

import io
import os
import pickle
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import chex
import jax
import orbax.checkpoint as ocp
import pytest
from numpy.testing import assert_array_equal

from tests.stored.examples import EXAMPLES, STATES, USES, arrays

ROOT = Path(__file__).parents[2]
FORMATS = ["b77b4c4"]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(jax.__version_info__ < (0, 10), reason="the first release needs JAX 0.10"),
    pytest.mark.filterwarnings("ignore::UserWarning"),  # The fits are cut short.
]


@pytest.fixture(scope="module", params=FORMATS)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    archive = ["git", "archive", "--output", folder / "code.tar", request.param, "fejax"]
    subprocess.run(archive, cwd=ROOT, check=True)
    shutil.unpack_archive(folder / "code.tar", folder, filter="data")
    program = ["-c", "from tests.stored import examples; examples.store('.')"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}  # After the folder, where it runs.
    subprocess.run([sys.executable, *program], cwd=folder, env=environment, check=True)
    return folder


def modules_named(stored):
    """The modules whose contents a pickle names by their own paths."""
    modules = []

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            modules.append(module)
            return super().find_class(module, name)

    Reader(io.BytesIO(stored)).load()
    return modules


def test_results_and_states_open_whole_and_still_work(folder, subtests):
    source, expected, answers = pickle.loads((folder / "expected").read_bytes())
    assert Path(source).is_relative_to(folder)
    for name, make in EXAMPLES.items():
        with subtests.test(name), ocp.StandardCheckpointer() as checkpointer:
            fresh = make()
            unpickled = pickle.loads((folder / f"{name}.pickle").read_bytes())
            again = pickle.dumps(unpickled)
            assert not [name for name in modules_named(again) if name.startswith("fejax")]
            for stored in (pickle.loads(again), checkpointer.restore(folder / name, fresh)):
                assert type(stored) is type(fresh)
                assert repr(stored).startswith(type(fresh).__name__)
                found = arrays(stored)
                for path, array in expected[name].items():
                    assert_array_equal(found[path], array)
                if name in USES:
                    answer = USES[name](stored)
                    chex.assert_trees_all_close(answer, answers[name], rtol=1e-4, atol=1e-5)
                if name in STATES:
                    assert STATES[name][1](stored).num_steps == stored.num_steps + 1


def test_every_public_class_opens_under_the_name_that_it_was_stored_by(folder):
    for (package, name), stored in pickle.loads((folder / "classes").read_bytes()).items():
        assert pickle.loads(stored) is getattr(import_module(package), name)
