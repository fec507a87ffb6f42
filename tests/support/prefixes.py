"""Local stand-ins for the two kinds of command prefix.

Like the real ones, each relays input and output through pipes of its own, and starts in another directory.
"""

from functools import partial

from repertory.extensions.environments import LocalEnvironment, PrefixEnvironment

_RELAY = "exec 3<&0; cd /; {{ cat <&3 2>/dev/null & }} | {command} 3<&- | cat"

# Joins its arguments and has a shell parse them again, after a banner and a warning.
LIKE_SSH = ["sh", "-c", "echo Welcome; echo Warning >&2; " + _RELAY.format(command='sh -c "$*"'), "like-ssh"]
# Passes its arguments on as they are.
LIKE_DOCKER = ["sh", "-c", _RELAY.format(command='"$@"'), "like-docker"]

FACTORIES = {
    "local": LocalEnvironment,
    "like-ssh": partial(PrefixEnvironment, LIKE_SSH),
    "like-docker": partial(PrefixEnvironment, LIKE_DOCKER),
}
