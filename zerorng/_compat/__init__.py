"""Every use of torch's private interfaces, and of those that differ by version. tests/compat/ pins them."""

from zerorng._compat.self_check import check_core

check_core()
