//! The mesh with real clients, servers and proxies.
