//! Finding adapters.

use std::fmt;
use std::sync::Arc;

use super::context::Context;
use crate::error::Result;
use crate::kernel::boundary::Host;
use crate::kernel::discovery::{SysfsDevice, devices};
use crate::kernel::linux::Linux;

/// A bnxt_re adapter that has not been opened.
///
/// ```
/// for device in bnxt_re::Device::list()? {
///     println!("{}: {:?}", device.name(), device.open().map(|context| context.chip()));
/// }
/// # Ok::<(), bnxt_re::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "ibv_device")]
pub struct Device(SysfsDevice);

impl Device {
    /// This machine's bnxt_re adapters, in order of name.
    #[doc(alias = "ibv_get_device_list")]
    pub fn list() -> Result<Vec<Self>> {
        Self::list_on(Arc::new(Linux))
    }

    #[doc(hidden)]
    pub fn list_on(host: Arc<dyn Host>) -> Result<Vec<Self>> {
        Ok(devices(&host)?.into_iter().filter(SysfsDevice::is_bnxt_re).map(Self).collect())
    }

    #[doc(hidden)]
    pub fn from_sysfs(device: SysfsDevice) -> Self {
        Self(device)
    }

    /// The adapter's name, such as `bnxt_re0`.
    #[doc(alias = "ibv_get_device_name")]
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Opens the adapter. This refuses a chip or a kernel driver that it does not know.
    #[doc(alias = "ibv_open_device")]
    pub fn open(&self) -> Result<Context> {
        Context::open(self.0.clone())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}
