"""The actors that run tasks: the root supervisor, conversations, tasks and timers; caps and recovery."""
