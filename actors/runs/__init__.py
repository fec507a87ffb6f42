"""The kinds of task: a run, a tool call, a compaction, and users' own. They hand out the contexts."""
