"""Thespian's system base for asyncio: mailboxes, timers, parents and children, and the effects that actors own."""
