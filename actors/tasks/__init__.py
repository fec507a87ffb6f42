"""The stored side of tasks: their lifecycle, the ownership tree and their waits. All of it runs inside commits."""
