"""Debug mode: a driver in front of another, which keeps a ledger and checks what goes through it."""
