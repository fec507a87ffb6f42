"""What users hold: the harness, handles, contexts, transactions, and definitions of tools, tasks and documents."""
