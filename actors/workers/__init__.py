"""Tool calls in other processes. A harness imports none of this until it needs a worker.

    host (pool, call) ──link── worker (worker_main) ──socket── runner (the worker's fork, which runs the tool)

Workers are Thespian actors in a helper process (helper, helper_main), on this machine (local) or others (remote,
service). Thespian only starts them and tracks the machines, since its queues do not survive the kill of a sender.
"""
