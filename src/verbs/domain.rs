//! Protection domains.

use std::fmt;
use std::sync::Arc;

use super::Context;
use crate::error::Result;
use crate::kernel::object::Object;

/// A set of queues and the memory that they may use. Clones share it.
#[derive(Clone)]
pub struct ProtectionDomain {
    pub(super) object: Arc<Object>,
    context: Context,
}

impl Context {
    /// Makes a protection domain.
    pub fn alloc_pd(&self) -> Result<ProtectionDomain> {
        let object = Arc::new(self.resources().alloc_pd()?);
        Ok(ProtectionDomain { object, context: self.clone() })
    }
}

impl ProtectionDomain {
    /// The adapter that it is on.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// The same for its clones, and for no other domain that exists at the same time.
    #[inline]
    pub(super) fn identity(&self) -> usize {
        Arc::as_ptr(&self.object).addr()
    }
}

impl fmt::Debug for ProtectionDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ProtectionDomain").field(&self.object.handle()).finish()
    }
}
