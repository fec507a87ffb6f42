"""What users declare: agents, extensions, tasks, documents, providers, and the configuration that holds them."""
