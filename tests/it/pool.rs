//! Reusing and reclaiming server connections.
