//! RoCE v2 between hosts, which are network namespaces joined by a veth.

mod damage;
mod loss;
mod multicast;
mod network;
mod rig;
mod routes;
mod sockets;
mod window;
