"""The Ledger: drafts, group commit, documents and publication."""
