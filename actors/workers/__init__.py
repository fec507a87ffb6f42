"""Tool calls in other processes. A harness imports only `config` until it needs a worker.

    host:     pool, call ──link── keeper (a Thespian actor) ──pipe── runner (its fork, which runs the tool)

A nursery is the clean helper process that holds a Thespian system, whose foreman creates the keepers. Thespian places
the workers and knows which machines are alive. Calls travel beside it, since its queues do not survive a sender's kill.
"""
