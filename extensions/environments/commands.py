"""Runs a command in a process group of its own, which a watcher on the same machine ends when the lifeline is cut."""

from collections.abc import Callable, Mapping, Sequence
from typing import Final

from .shell import Shell, quote

# The left of the pipe runs the command, and tells the right its group and then its status. It runs in the foreground,
# since a shell makes background jobs deaf to SIGINT. The watcher is outside the group, out of reach of a `kill 0`.
_SUPERVISE: Final = """
[ -e "$_directory" ] || finish ENOENT
[ -d "$_directory" ] || finish ENOTDIR
cd "$_directory" || finish EACCES
if command -v setsid >/dev/null; then
    _in_new_group() { setsid "$@"; }
else
    _in_new_group() { bash -c 'set -m; "$@"; exit $?' bash "$@"; }
fi
_end_group() {
    kill -TERM "-$_group" || return
    for _tick in 1 2 3 4 5 6 7 8 9 10; do
        sleep 0.1
        kill -0 "-$_group" || return
    done
    kill -KILL "-$_group"
}
_shell=$(command -v bash || echo sh)
exec 3<&0 4>&1
{
    _in_new_group sh -c 'echo started $$; exec "$@" >&4 2>&4 4>&-' sh "$_shell" -c -- "$_command" </dev/null 3<&-
    echo $?
} | {
    read -r _word _group
    [ "$_word" = started ] || finish EIO
    exec 2>/dev/null
    { read -r _word <&3; _end_group; } >/dev/null 4>&- &
    read -r _status
    kill -KILL $!
    _end_group
    wait
    finish "$_status"
}
exit
"""


async def run_command(
    prefix: Sequence[str],
    directory: str,
    directory_word: str,
    command: str,
    output: Callable[[bytes], None],
    variables: Mapping[str, str],
) -> int:
    """Runs `command` in `directory`, which the shell knows as `directory_word`."""
    script = f"_directory={directory_word} _command={quote(command)}{_SUPERVISE}"
    async with Shell.start(prefix, script, directory, variables=variables) as shell:
        async for chunk in shell.output():
            output(chunk)
        return shell.status
