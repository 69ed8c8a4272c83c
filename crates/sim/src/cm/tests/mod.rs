mod binding;
mod handshake;
mod rig;
