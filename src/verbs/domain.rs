//! Protection domains.

use std::fmt;
use std::sync::Arc;

use super::context::Context;
use crate::error::Result;
use crate::kernel::object::Object;

/// A set of queues and the memory that they may use. Clones share it.
///
/// ```
/// # let context = bnxt_re_sim::Adapter::new(bnxt_re_sim::Profile::P7).open()?;
/// let pd = context.alloc_pd()?;
/// let buffers = pd.buffers(16, 4096)?;
/// assert_eq!((buffers.len(), buffers[0].capacity()), (16, 4096));
/// # Ok::<(), bnxt_re::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias("ibv_pd", "pd", "ibv_dealloc_pd"))]
pub struct ProtectionDomain {
    pub(super) object: Arc<Object>,
    context: Context,
}

impl Context {
    /// Makes a protection domain.
    #[doc(alias = "ibv_alloc_pd")]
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
