//! Linux's uverbs core: commands, ioctl methods, handles and event files.

mod attributes;
mod command;
mod events;
mod kernel;
mod method;
mod objects;
mod session;

pub use events::EventFiles;
pub use kernel::Kernel;
pub use session::InFlight;
