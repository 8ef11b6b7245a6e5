import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from fejax._base import inputs, labels

FRAME = pd.DataFrame({"age": [30, 40, 50], "smokes": [True, False, True], "dose": [0.5, 1, 2]})
NUMBERS = np.array([[30, 1, 0.5], [40, 0, 1], [50, 1, 2]])
COLUMNS = "age", "smokes", "dose"


@pytest.mark.parametrize("convert", [inputs.as_array, inputs.as_data])
@pytest.mark.parametrize(
    "frame", [FRAME, FRAME.convert_dtypes(), FRAME.astype({"age": "category"}), NUMBERS.tolist()]
)
def test_columns_of_mixed_types_give_their_numbers(convert, frame):
    assert_array_equal(convert("data", frame), NUMBERS, strict=True)


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([True, None], dtype="boolean"),
        pd.DataFrame({"a": [1, None], "b": [True, False]}).convert_dtypes(),
        np.ma.array([1, 2], mask=[0, 1]),
    ],
)
def test_a_missing_value_is_named_by_its_row(column):
    with pytest.raises(ValueError, match=r"data\[1(, 0)?\] = nan"):
        inputs.as_columns("data", column)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (FRAME.assign(town=pd.Categorical(list("aba"))), r"data\['town'\].*'a'.*get_dummies"),
        (FRAME.assign(day=pd.date_range("2020", periods=3)), r"data\['day'\].*times"),
        (np.array(["2020-01-01"], "datetime64[ns]"), "times"),
        ([[1, 2], [3]], "different lengths"),
        ([np.ones((2, 2)), np.ones((2, 3))], "different lengths"),
        ({"a": 1}, "is a dict"),
        ([1j], "holds a complex"),
        (None, "is a NoneType"),
    ],
)
def test_what_is_not_numbers_is_named_with_its_remedy(value, message):
    with pytest.raises(ValueError, match=message):
        inputs.as_array("data", value)


def test_integers_stay_integers_for_a_users_function_unless_they_would_wrap_round():
    assert inputs.as_data("data", FRAME.age).dtype.kind == "i"
    assert inputs.as_data("data", [True, False]).dtype == bool
    assert jax.numpy.asarray(inputs.as_data("data", [2**40]))[0] == 2.0**40


def test_a_users_function_is_warned_of_a_column_that_float32_flattens():
    steps = np.arange(100.0)
    inputs.as_data("data", np.c_[steps, 1e9 + 1e4 * steps, (steps + 0.1) - steps, steps + np.inf])
    with pytest.warns(RuntimeWarning, match=r"data\[:, 1\] varies by about 96 around 1e\+09"):
        inputs.as_data("data", np.c_[steps, 1e9 + steps])


def test_a_key_may_be_raw_but_not_a_seed():
    assert inputs.as_key(jax.random.PRNGKey(3)) == jax.random.key(3)
    for wrong in (3, NUMBERS, np.random.default_rng(0), jax.random.split(jax.random.key(0))):
        with pytest.raises(ValueError, match="key must be one PRNG key"):
            inputs.as_key(wrong)


@pytest.mark.parametrize(
    "row", [FRAME.iloc[:1, ::-1], FRAME.iloc[0, ::-1], dict(FRAME.iloc[0, ::-1]), NUMBERS[0]]
)
def test_a_new_row_is_matched_by_name_and_may_stand_alone(row):
    assert_array_equal(labels.as_new_rows("x", row, (3,), COLUMNS), NUMBERS[:1], strict=True)


def test_a_series_is_one_column_for_a_model_that_has_one():
    assert labels.as_new_rows("x", FRAME.age[[2, 0]], (1,), ("age",)).tolist() == [[50], [30]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [(FRAME[["age", "dose"]], "needs .*'smokes'"), (NUMBERS[:2].T, r"rows of shape \(3,\)")],
)
def test_other_columns_than_in_training_are_refused(rows, message):
    with pytest.raises(ValueError, match=message):
        labels.as_new_rows("x", rows, (3,), COLUMNS)


def test_named_classes_keep_their_codes_on_new_data():
    codes, classes = labels.as_codes("y", pd.Categorical(["low", "high"], ["low", "mid", "high"]))
    assert codes.tolist() == [0, 2]
    assert labels.as_codes("y", ["high", "mid"], classes)[0].tolist() == [2, 1]
    assert labels.as_codes("y", ["b", "a"])[1] == ("a", "b")
    with pytest.raises(ValueError, match="'top', which is not among"):
        labels.as_codes("y", ["top"], classes)
