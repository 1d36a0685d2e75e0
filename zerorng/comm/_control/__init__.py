"""The control channel: small JSON values between ranks, and waits that name a late or dead one."""
