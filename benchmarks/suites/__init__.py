"""One module per package. Each has `cases()`, which yields `Case`s."""
