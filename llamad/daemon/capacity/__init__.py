"""Who gets memory and who gets requests: the ledger, the leases and the scheduler."""
