"""What `repertory demo` runs, kills and checks."""
