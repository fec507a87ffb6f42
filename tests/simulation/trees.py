"""Users' tasks: random trees, whose shape is their input, and deliveries."""

from repertory.actors import Done, Fail, Goto, InboxStalled, Sleep, Task, Unanswered, Wait, task

from .world import SIGNAL, tally


class Planned(Exception):
    """A failure that the simulation asked for."""


def random_tree(world, depth=0):
    width = world.luck.choice((0, 1, 2, 3)) if depth < 3 and world.chance(0.9 - 0.3 * depth) else 0
    return {
        "children": [random_tree(world, depth + 1) for _ in range(width)],
        "background": world.chance(0.1),
        "join": world.luck.choice(("all_settled", "fail_fast", "any", "inline", "never")),
        "work": world.pick({"none": 4, "nap": 2, "signal": 2, "signal or nap": 2, "ask": 1, "submit": 1}),
        "end": world.pick({"done": 6, "fail": 2, "raise": 1}),
        "cleanup": world.pick({"none": 3, "tally": 3, "child": 1, "raise": 0.3}),
    }


LEAF = {"children": [], "background": False, "join": "never", "work": "nap", "end": "done", "cleanup": "none"}

node = Task("node")


@node.phase
async def spawn(ctx):
    plan = ctx.input
    started = [await ctx.start(node, each, background=each["background"]) for each in plan["children"]]
    own = [child for child, each in zip(started, plan["children"], strict=True) if not each["background"]]
    ids = [child.id for child in started]
    ctx.deps.expect(await ctx.memo("children", ids) == ids, f"a rerun of {ctx.task_id} started other children")
    await ctx.deps.dawdle()
    if plan["join"] == "inline":
        for child in own:
            await child.wait()
    elif plan["join"] != "never" and own:
        return Wait(own, plan["join"], then=work)
    return Goto(work)


@node.phase
async def work(ctx):
    world, kind = ctx.deps, ctx.input["work"]
    if ctx.wake is not None:
        world.exercised["wake: tasks"] += 1
        world.expect(all(each.status == "terminal" for each in ctx.wake.value), f"{ctx.task_id} outran its children")
    await world.dawdle()
    if kind in ("ask", "submit"):
        child = await ctx.conversation()
        if kind == "submit":
            return Sleep(submission=await ctx.submit(child, f"job of {ctx.task_id}"), then=finish)
        try:
            await child.ask(f"job of {ctx.task_id}", request_id=ctx.idempotency_key)
        except (Unanswered, InboxStalled):
            return Fail("no answer")
    elif kind != "none":
        until = ctx.now() + world.luck.choice((0, 0.005, 2, 86400)) if "nap" in kind else None
        return Sleep(deadline=until, signal=SIGNAL if "signal" in kind else None, then=finish, state=until)
    return Goto(finish)


@node.phase
async def finish(ctx):
    if ctx.wake is not None:
        ctx.deps.woke(ctx, "work", ctx.state)
    await ctx.deps.dawdle()
    if ctx.input["end"] == "raise":
        raise Planned
    step = Done if ctx.input["end"] == "done" else Fail
    return step("so planned", commit=lambda tx: tx.append(ctx.task_id, kind="ended"))


@node.on_abort
async def clean_up(ctx):
    world, kind = ctx.deps, ctx.input["cleanup"]
    world.handled_aborts.add(ctx.task_id)
    for child_id in await ctx.memo("children") or ():
        child = await ctx.task(child_id).info()
        world.expect(child.background or child.status == "terminal", f"{ctx.task_id} cleans up before {child_id}")
    await world.dawdle()
    if kind == "tally":
        await ctx.commit(lambda tx: tally(tx, f"cleanup of {ctx.task_id}"), key="cleanup")
    elif kind == "child":
        await (await ctx.start(node, LEAF)).wait()
    elif kind == "raise":
        raise Planned


@task
async def deliver(ctx):
    answer = ctx.wake.value
    ctx.deps.expect(answer.status in ("done", "unanswered"), f"{answer} was delivered before it settled")
    await ctx.deps.dawdle()
    return Done(commit=lambda tx: tx.append(answer.submission_id, kind="delivered"))
