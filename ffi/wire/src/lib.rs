//! InfiniBand packet layouts.
