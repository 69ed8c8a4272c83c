//! The rigs that this crate's tests share with the fuzz targets.

pub mod cm;
pub mod driver;
