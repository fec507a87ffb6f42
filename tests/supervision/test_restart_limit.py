import json
import os
import subprocess
import sys
from pathlib import Path

from support.paths import PYTHONPATH

APP = Path(__file__).with_name("dying_app.py")


def run_app(folder, *inputs, probation=30):
    command = [sys.executable, APP, str(probation), *inputs]
    finished = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | {"PYTHONPATH": PYTHONPATH},
        capture_output=True,
        text=True,
        check=False,
    )
    assert finished.returncode == 0, finished.stderr
    summary = json.loads(finished.stdout)
    return summary["results"], summary["starts"]


def test_a_tool_that_kills_its_process_is_given_up_and_the_calls_beside_it_finish(tmp_path):
    results, starts = run_app(tmp_path, "slow killer slow", "slow")
    assert [sorted(each) for each in results] == [["fine", "fine", "restart_limit"], ["fine"]]
    assert starts == {"killer": 5, "report restart_limit": 1}


def test_a_call_that_awaits_the_killers_subagent_is_not_blamed(tmp_path):
    ((result,),), starts = run_app(tmp_path, "inline")
    assert result.startswith("The tool killer failed. It crashed 5 times without progress")
    assert starts == {"killer": 5, "report restart_limit": 1}


def test_two_killers_are_both_found(tmp_path):
    results, starts = run_app(tmp_path, "killer", "slow", "killer")
    assert results == [["restart_limit"], ["fine"], ["restart_limit"]]
    assert starts["report restart_limit"] == 2


def test_a_killer_is_found_between_calls_that_outlast_their_trial(tmp_path):
    results, _ = run_app(tmp_path, "patient", "killer", "patient", probation=0.1)
    assert results == [["fine"], ["restart_limit"], ["fine"]]


def test_new_calls_that_each_kill_once_do_not_use_up_a_long_calls_limit(tmp_path):
    results, starts = run_app(tmp_path, "patient", "unsafe_killer", probation=0.02)
    assert results == [["fine"], ["interrupted"] * 7]
    assert starts == {"unsafe_killer": 7}


def test_a_crowd_of_suspects_is_tried_in_groups(tmp_path):
    # One at a time, their trials would outlast the minute after which the app gives up.
    results, _ = run_app(tmp_path, " ".join(["slow"] * 700), "killer")
    assert results == [["fine"] * 700, ["restart_limit"]]
