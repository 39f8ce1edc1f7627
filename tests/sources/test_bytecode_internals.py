"""This Python's instructions have the names that Packhorse knows."""

import inspect

from packhorse.sources import bytecode_internals

SOURCE = """
def function(row):
    global total
    import json
    total = SCALE * config.size
    seen.append(row)
    table[row] = state.latest = 1
    return lambda: getattr(inner, "by_name")
"""
CODE = compile(SOURCE, "<test>", "exec").co_consts[0]
GLOBALS = {"SCALE", "config", "seen", "table", "state", "getattr", "inner"}


def test_the_names_that_code_reads_are_found_by_kind():
    attributes, globals_, imported = bytecode_internals.names_by_kind(CODE)
    assert attributes >= {"size", "append", "by_name"}
    assert globals_ == bytecode_internals.globals_in(CODE) == GLOBALS
    assert imported == {"json"}


def test_the_names_that_code_changes_are_found():
    assert bytecode_internals.read_and_written(CODE)[1] == {"total", "seen", "table", "latest"}
    read, written = bytecode_internals.outer_names(CODE)
    assert (set(read), written) == (GLOBALS, {"total", "seen", "table"})


def test_a_peek_is_told_from_a_loop():
    class Asked:
        def __iter__(self):
            caller = inspect.currentframe().f_back
            return iter([bytecode_internals.is_next_of_iter(caller.f_code, caller.f_lasti)])

    peek = next(iter(Asked()))
    iterator = iter(Asked())
    assert (peek, *iterator, *Asked()) == (True, False, False)
