//! Safe libfabric.
