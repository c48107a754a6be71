//! One connection to a server, and the pool that leases such connections.
