from dataclasses import dataclass

import pytest
from pydantic import PositiveInt

from llama_index_crag.runtime.options import Seconds, checked


@checked
@dataclass(frozen=True)
class Kettle:
    cups: PositiveInt = 1
    timeout: Seconds | None = None
    names: list[str] | None = None


def test_arguments_are_passed_on_as_they_came():
    names = ["tea"]
    kettle = Kettle(2, timeout=30, names=names)
    assert (repr(kettle.timeout), kettle.names is names) == ("30", True)


@pytest.mark.parametrize("kind", [TypeError, ValueError])
def test_an_error_names_the_option_and_what_it_takes(kind):
    with pytest.raises(kind, match=r"Kettle\(cups=...\): it should be greater than 0; got 0."):
        Kettle(0)


@pytest.mark.parametrize("timeout", ["sk-secret", True, float("nan"), float("inf")])
def test_nothing_is_converted_and_no_text_is_shown(timeout):
    with pytest.raises(ValueError, match="timeout") as caught:
        Kettle(timeout=timeout)
    assert "secret" not in str(caught.value)
