"""mypy lets an override add a parameter or change a default, so these are compared here."""

import inspect

import pytest

from repertory import actors
from repertory.hosts import client

LOCAL_ONLY = {"deliver", "as_of", "grace"}
"""Parameters that the client does without."""
KINDS = [
    (actors.ActorLike, actors.ActorHandle, client.RemoteActor),
    (actors.HarnessLike, actors.Harness, client.Client),
    (actors.ConversationLike, actors.Conversation, client.RemoteConversation),
    (actors.ScheduleLike, actors.ScheduleHandle, client.RemoteSchedule),
    (actors.SubmissionLike, actors.Submission, client.RemoteSubmission),
    (actors.TaskLike, actors.TaskHandle, client.RemoteTask),
]


def methods(kind, without=()):
    return {
        name: [
            (p.name, p.kind, p.default) for p in inspect.signature(each).parameters.values() if p.name not in without
        ]
        for name, each in inspect.getmembers(kind, inspect.isfunction)
        if not name.startswith("_")
    }


@pytest.mark.parametrize(("protocol", "local", "remote"), KINDS)
def test_the_local_and_the_remote_class_take_the_protocols_parameters(protocol, local, remote):
    declared = methods(protocol)
    assert methods(remote) == declared
    assert {name: each for name, each in methods(local, LOCAL_ONLY).items() if name in declared} == declared
