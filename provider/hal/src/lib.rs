//! The trait that a device implements, and its back ends.
