//! Device discovery and commands to `/dev/infiniband`.

pub mod boundary;
