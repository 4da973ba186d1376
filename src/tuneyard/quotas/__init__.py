"""The pool's policy, as pure as the core: quotas, borrowing and reclaiming."""
