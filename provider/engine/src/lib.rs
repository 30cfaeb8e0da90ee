//! Verbs objects and the InfiniBand transports, without I/O.
