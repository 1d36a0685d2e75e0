"""A job that loses a host, carries on with fewer ranks, and ends on the same bits."""
