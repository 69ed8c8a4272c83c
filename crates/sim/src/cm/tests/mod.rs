mod binding;
mod handshake;
mod namespaces;
