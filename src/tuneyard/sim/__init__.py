"""The pool's policy and the core on a virtual clock."""
