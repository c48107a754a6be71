//! Tasks that talk to the servers directly, with a login of their own: `scan` and `restore`.
