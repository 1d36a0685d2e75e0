"""Every use of torch's private interfaces. The tests in tests/compat/ fail when torch changes one."""
