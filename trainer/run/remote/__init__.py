"""A run in an object store: reading it, mirroring it, and the lease that keeps a second job out."""
