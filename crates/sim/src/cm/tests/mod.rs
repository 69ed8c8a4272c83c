mod binding;
mod handshake;
mod namespaces;
mod rig;
