"""The commit line: drafts, group commit, documents and publication."""
