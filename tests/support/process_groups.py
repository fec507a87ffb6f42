import asyncio
import subprocess


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    # "Zl" is a process whose first thread has ended before its others. It still holds its files, and cannot be reaped.
    return bool(state) and (not state.startswith("Z") or "l" in state)


async def until_ended(pids):
    """These are not our children, so there is no event to wait on."""
    assert pids
    async with asyncio.timeout(15):
        while any(alive(int(pid)) for pid in pids):
            await asyncio.sleep(0.02)
