"""Programs that own a harness, and the client that reaches one."""
