//! The daemon that owns devices, ports and QP numbers.
