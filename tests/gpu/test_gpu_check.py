"""tests/gpu_check.sh, with stand-ins for the programs that it runs and failures planted in them."""

import argparse
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from xqa._cli import bench

HERE = Path(__file__).resolve().parent
STAND_IN = """#!/bin/bash
call="${XQA_CUDA_ARCHS-} ${XQA_KERNEL-} ${*@Q}"
echo "$call" >>"$CALLS"
[[ ! $call =~ $PLANTED_IN ]] || eval "$PLANTED"
[[ $1 != -c ]] || echo "$MAJOR"
"""


class Run:
    def __init__(self, folder, *arguments, planted_in="^$", planted="", major=9):
        for program in ("python3", "compute-sanitizer"):
            (folder / program).write_text(STAND_IN)
            (folder / program).chmod(0o755)
        out = folder / "out"
        env = {"PATH": f"{folder}:{os.environ['PATH']}", "CALLS": str(folder / "calls"), "OUT": str(out)}
        env |= {"PLANTED_IN": planted_in, "PLANTED": planted, "MAJOR": str(major)}
        done = subprocess.run([HERE.parent / "gpu_check.sh", *arguments], env=env, capture_output=True, timeout=60)
        self.status, self.calls = done.returncode, (folder / "calls").read_text().splitlines()
        self.log = (out / "log.txt").read_text()
        rows = re.findall(r"^(\S+(?: RUN)?) +\d+ s  (.*)$", (out / "table.txt").read_text(), re.MULTILINE)
        self.verdicts = {name: verdict for verdict, name in rows}
        self.not_passed = {name: verdict for name, verdict in self.verdicts.items() if verdict != "passed"}


def test_it_builds_for_one_gpu_and_checks_and_times_the_default_first(tmp_path):
    run = Run(tmp_path)
    assert (run.status, run.not_passed) == (0, {})
    assert run.calls[1].startswith("90  '-m' 'pip'")
    assert list(run.verdicts)[3:5] == ["default: kernel tests", "default: beside the peers"]


def test_every_file_and_benchmark_flag_that_it_names_exists(tmp_path):
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    calls = [shlex.split(call) for call in Run(tmp_path).calls]
    assert len([parser.parse_args(call[3:]) for call in calls if call[:3] == ["-m", "xqa", "bench"]]) == 7
    paths = {
        word for call in calls for word in call if word.startswith(str(HERE.parents[1])) and str(tmp_path) not in word
    }
    assert len(paths) > 5 and [path for path in paths if not Path(path).exists()] == []


def test_another_gpu_has_no_hopper_rows(tmp_path):
    run = Run(tmp_path, major=12)
    assert run.calls[1].startswith("120 ")
    assert {name.split(":")[0] for name in run.verdicts if ":" in name} == {"default", "ampere"}


def test_a_fault_in_one_kernel_type_costs_only_its_rows_and_keeps_its_details(tmp_path):
    run = Run(tmp_path, planted_in="hopper", planted="echo an illegal address >&2; kill -SEGV $$")
    assert run.status == 1
    assert run.not_passed == {name: "FAILED" for name in run.verdicts if name.startswith("hopper")}
    assert run.log.count("an illegal address") == len(run.not_passed) == 8


def test_a_hang_costs_one_row_and_leaves_no_process_to_wait_for(tmp_path):
    run = Run(tmp_path, "--row-seconds", "2", planted_in="ampere.*whole_gpu", planted="echo last words; sleep 600")
    assert run.not_passed == {"ampere: a loaded GPU": "TIMEOUT"}
    assert "last words" in run.log and list(run.verdicts)[-1].startswith("torch ops")


def test_rows_past_the_deadline_are_named_and_fail_the_run(tmp_path):
    run = Run(tmp_path, "--seconds", "3", planted_in="'info'", planted="sleep 600")
    assert run.status == 1
    assert list(run.verdicts.values()) == ["passed", "TIMEOUT", *["NOT RUN"] * (len(run.verdicts) - 2)]


def test_the_log_and_the_table_outlive_the_script(tmp_path):
    kill_the_script = "echo last words; kill -KILL $(awk '{print $4}' /proc/$PPID/stat)"  # the parent of `timeout`
    run = Run(tmp_path, planted_in="'bench'", planted=kill_the_script)
    assert run.status != 0 and "last words" in run.log
    assert list(run.verdicts)[-1] == "default: kernel tests"


@pytest.mark.parametrize(("planted_in", "row"), [("capability", "a GPU that torch can use"), ("'pip'", "build")])
def test_it_stops_when_nothing_could_run(tmp_path, planted_in, row):
    run = Run(tmp_path, planted_in=planted_in, planted="exit 1")
    assert (run.status, run.verdicts) == (1, {row: "FAILED"})


def test_rows_can_be_chosen(tmp_path):
    assert list(Run(tmp_path, "--only", "hopper: .*sweep").verdicts) == ["build", "hopper: tuning sweep"]


def test_a_failure_is_printed_although_pytest_never_finishes(tmp_path):
    (tmp_path / "test_planted.py").write_text(
        "import os\ndef test_wrong(): assert 2 + 2 == 5\ndef test_fault(): os._exit(9)\n"
    )
    env = {"PYTHONPATH": str(HERE), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "report_at_once", "--no-summary"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 9 and "assert (2 + 2) == 5" in done.stdout
