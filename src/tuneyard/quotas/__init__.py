"""The pool's rules for quotas, borrowing and recalls. Like the core, it has no clock or I/O."""
