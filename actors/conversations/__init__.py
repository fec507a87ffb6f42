"""The stored side of conversations: the inbox, the transcript, the model's context, deleting and pruning."""
