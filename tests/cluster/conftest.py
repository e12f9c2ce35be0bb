from jobs import expected  # noqa: F401
