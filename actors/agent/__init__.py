"""Conversations: the inbox, the model's context, and the tasks that make up a run."""
