//! RoCE v2 between hosts, which are network namespaces joined by a veth.

mod acks;
mod damage;
mod loss;
mod network;
mod rig;
mod sockets;
