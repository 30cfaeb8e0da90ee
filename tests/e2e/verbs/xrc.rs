//! Extended reliable connections.
