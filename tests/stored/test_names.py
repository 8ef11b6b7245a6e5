"""New pickles name classes in a way that does not depend on their files."""

import copy
import pickle
import pkgutil
from importlib import import_module

import chex
import numpy as np

import fejax
from fejax._base import stored
from fejax._base.records import Record


class Half(fejax.Tsallis):
    pass


def test_a_pickle_names_the_public_class_and_not_its_file():
    result = fejax.thermodynamics([0.0, 1.0], 1.0)
    assert b"fejax:Thermodynamics" in pickle.dumps(result)
    assert b"core" not in pickle.dumps(result).replace(b"numpy._core", b"")
    state = fejax.exponentiated_gradient(0.1).init(np.ones(2) / 2)
    for value in result, state, Half(1.5):
        for again in pickle.loads(pickle.dumps(value)), copy.copy(value), copy.deepcopy(value):
            assert type(again) is type(value)
            chex.assert_trees_all_equal(again, value)


def test_no_two_classes_share_a_stored_name():
    for file in stored._files("fejax"):
        for cls in vars(import_module(file)).values():
            if (
                isinstance(cls, type)
                and cls.__reduce__.__qualname__ == Record.__reduce__.__qualname__
            ):
                assert pkgutil.resolve_name(stored.stored_name(cls)) is cls


def test_the_table_of_moves_hides_no_file_and_leads_to_classes():
    files = set(stored._files("fejax"))
    for old in stored._MOVED:
        assert f"fejax.{old.partition(':')[0]}" not in files
        assert isinstance(pkgutil.resolve_name(f"fejax.{old}"), type)
