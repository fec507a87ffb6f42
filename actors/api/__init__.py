"""What users hold: handles, contexts and the transaction."""
