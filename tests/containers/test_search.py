"""What an object holds, for the walks that look for generators, dtypes and side effects."""

import functools
import random
from types import SimpleNamespace

from treevmap.containers.search import held_by, nearby

GENERATOR = random.Random(0)


def test_a_function_holds_its_variables_defaults_and_the_globals_of_inner_functions():
    def func(a="default", *, b="keyword"):
        return lambda: (variable, GENERATOR)

    assert held_by(func) == ["default", "keyword", GENERATOR]  # `variable` is yet to be assigned
    variable = "variable"
    assert held_by(func) == ["variable", "default", "keyword", GENERATOR]


def test_names_pick_attributes_but_leave_all_items():
    class Table(dict):
        pass

    table = Table(key="value")
    table.named, table.other = 1, 2
    assert [*held_by(table)] == ["value", "key", 1, 2]
    assert [*held_by(table, ["named"])] == ["value", "key", 1]
    assert [*held_by(functools.partial(max, 1, key=abs))] == [max, 1, abs]


def test_a_long_list_does_not_hide_an_attribute():
    listed, owner = [{} for _ in range(100)], SimpleNamespace(inner=SimpleNamespace(g=GENERATOR))
    assert GENERATOR in nearby([lambda: (listed, owner)])
    assert GENERATOR in nearby([[GENERATOR]])
