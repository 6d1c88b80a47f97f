"""The rules of the design page that can be read from the source."""

import re

from installation import CHECKOUT

LIBRARY = [path for path in sorted((CHECKOUT / "src").glob("*/**/*.[ch]"))
           if path.parent.name != "run"]
INTERNALS = re.compile(
    r"\b(MyProc|MyProcPort|ProcGlobal|PGPROC|PROCLOCK|ActivePortal|QueryCancelPending|GucStack"
    r"|t_infomask|rd_createSubid|rd_indam|find_setting|(?:en|dis)able_timeout\w*|table_tuple_\w+"
    r"|CatalogTuple\w+|sigaction|timer_\w+|kill|WaitLatch|SetLatch)\b")


def folder(path):
    return path.relative_to(CHECKOUT / "src").parts[0]


def code(path):
    return re.sub(r'/\*.*?\*/|"(?:\\.|[^"\\])*"', "", path.read_text(), flags=re.S)


def users(name):
    return {path.name for path in LIBRARY if path.suffix == ".c" and name in code(path)}


def test_each_folder_uses_only_those_above_it():
    table = (CHECKOUT / "docs" / "design.md").read_text().split("## Layers")[1].split("\n## ")[0]
    order = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|([^|]*)\|", table, re.M)))
    assert {folder(path) for path in LIBRARY} <= set(order)
    assert [(path.name, used) for path in LIBRARY
            for used in re.findall(r'^#include "(\w+)/', path.read_text(), re.M)
            if (CHECKOUT / "src" / used).is_dir()
            and order.index(used) > order.index(folder(path))] == []


def test_internals_are_used_only_in_server():
    assert [(path.name, found[0]) for path in LIBRARY
            if path.parent.name != "server" and path.name != "compat.h"
            and (found := INTERNALS.search(code(path)))] == []


def test_one_path_takes_every_lock_and_one_loop_waits():
    assert users("wait_for_lock(") == users("try_for_lock(") == {"queue.c", "call.c"}
    assert users("waiters_sleep(") == {"waiters.c", "call.c"}
