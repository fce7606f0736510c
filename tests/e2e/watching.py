"""Following a live `run`, and checking what it left."""

import json
import re

import psutil

from tests.harness import cli, wait_until


def read_to_step(run, step):
    lines = []
    for line in run.stdout:
        lines.append(line)
        if (shown := re.match(r" *(\d+)/\d+ ", line)) and int(shown[1]) >= step:
            return int(shown[1])
    raise AssertionError("".join(lines))


def child(run, word):
    return next(each for each in run.children() if word in each.cmdline())


def assert_all_gone(processes):
    wait_until(
        lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in processes),
        15,
        psutil.Error,
    )


def assert_trained_once(folder, steps, batch=32):
    status = json.loads(cli("status", folder, "--json").stdout)
    ledger = status["ledger"]
    assert ledger["produced"] == ledger["trained"] + ledger["waiting"] + sum(ledger["dropped"].values())
    assert (status["step"], ledger["trained"]) == (steps, steps * batch)
    assert [(engine["version"], engine["checksum"]) for engine in status["engines"]] == [(steps, status["checksum"])]
    return status
