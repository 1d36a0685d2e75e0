"""Every use of torch's private interfaces, and of those that differ by version. tests/compat/ pins them."""
