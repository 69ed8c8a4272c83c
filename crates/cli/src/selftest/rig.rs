//! Two queue pairs on one adapter, and data whose every byte can be checked.

use std::fmt;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use bnxt_re::{
    Buffer, Completion, CompletionQueue, Context, Data, Opcode, ProtectionDomain, QpConfig,
    QueuePair, Rc, Request, Status, Transport,
};

pub const PATIENCE: Duration = Duration::from_secs(10);
/// Holds both queues of a QP of the default depths.
pub const CQ_DEPTH: u32 = 256;

/// A name for the report, and what to run.
pub type Check = (&'static str, fn(&Context) -> Result<()>);

/// The error of a check that this chip, kernel or installation cannot run.
#[derive(Debug)]
pub struct Lacks(pub String);

impl fmt::Display for Lacks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "there is no {}", self.0)
    }
}

impl std::error::Error for Lacks {}

/// A QP with a CQ of its own.
pub struct End<K> {
    pub qp: QueuePair<K>,
    pub cq: CompletionQueue,
}

impl<K: Transport> End<K> {
    pub fn new(pd: &ProtectionDomain, shape: impl Fn(QpConfig) -> QpConfig) -> Result<Self> {
        Self::on(pd.context().create_cq(CQ_DEPTH)?, pd, shape)
    }

    pub fn on(
        cq: CompletionQueue,
        pd: &ProtectionDomain,
        shape: impl Fn(QpConfig) -> QpConfig,
    ) -> Result<Self> {
        let qp = pd.create_qp(&shape(QpConfig::new(&cq)))?;
        Ok(Self { qp, cq })
    }

    pub fn post<D: Data>(&mut self, request: Request<K, D>) -> Result<()> {
        Ok(self.qp.send.post(request).map_err(|it| it.error)?)
    }

    /// Posts a receive of `bytes`.
    pub fn offer(&mut self, bytes: usize) -> Result<()> {
        let buffer = self.qp.pd().buffer(bytes.max(1))?;
        Ok(self.qp.recv.post(0, buffer).map_err(|it| it.error)?)
    }

    /// The next completion, whatever it is.
    pub fn next(&mut self) -> Result<Completion> {
        (self.cq.wait(PATIENCE)?).with_context(|| format!("no completion in {PATIENCE:?}"))
    }

    /// The next completion, which must be a success of this kind.
    pub fn complete(&mut self, opcode: Opcode) -> Result<Completion> {
        let completion = self.next()?;
        expect_status(&completion, Status::Success)?;
        expect("the opcode", completion.opcode(), opcode)?;
        expect("the QP number", completion.qp_number(), self.qp.number())?;
        Ok(completion)
    }

    /// Posts a request, and waits for it.
    pub fn run<D: Data>(&mut self, request: Request<K, D>, opcode: Opcode) -> Result<Completion> {
        self.post(request)?;
        self.complete(opcode)
    }

    /// The next completion, which must be the receive of `message`.
    pub fn receive(&mut self, message: &[u8]) -> Result<Completion> {
        let completion = self.complete(Opcode::Receive)?;
        expect("the length", completion.byte_len() as usize, message.len())?;
        expect_bytes(&contents(&completion), message)?;
        Ok(completion)
    }
}

/// Two connected RC QPs. The near one sends.
pub struct Pair {
    pub pd: ProtectionDomain,
    pub near: End<Rc>,
    pub far: End<Rc>,
}

impl Pair {
    pub fn new(context: &Context) -> Result<Self> {
        Self::shaped(context, |config| config)
    }

    pub fn shaped(context: &Context, shape: impl Fn(QpConfig) -> QpConfig) -> Result<Self> {
        let pd = context.alloc_pd()?;
        Self::of(End::new(&pd, &shape)?, End::new(&pd, &shape)?)
    }

    pub fn of(near: End<Rc>, far: End<Rc>) -> Result<Self> {
        let pd = near.qp.pd().clone();
        let pair = Self { pd, near, far };
        pair.connect()?;
        Ok(pair)
    }

    pub fn connect(&self) -> Result<()> {
        let (near, far) = (self.near.qp.endpoint()?, self.far.qp.endpoint()?);
        self.near.qp.connect(&near, &far)?;
        Ok(self.far.qp.connect(&far, &near)?)
    }

    /// Sends `request` to a new receive, where `message` must arrive.
    pub fn deliver<D: Data>(
        &mut self,
        request: Request<Rc, D>,
        message: &[u8],
    ) -> Result<Completion> {
        self.far.offer(message.len())?;
        self.near.run(request, Opcode::Send)?;
        self.far.receive(message)
    }
}

/// The most inline data that a QP can really have here.
///
/// A P7 under an older kernel is held to firmware's limit, which the kernel does not report.
pub fn most_inline_bytes(context: &Context) -> Result<u32> {
    const ON_EVERY_KERNEL: u32 = 96;
    let (pd, cq, most) =
        (context.alloc_pd()?, context.create_cq(1)?, context.limits().inline_bytes);
    match pd.create_qp::<Rc>(&QpConfig::new(&cq).inline_bytes(most)) {
        Err(error) if error.errno() == libc::EINVAL && most > ON_EVERY_KERNEL => {
            Ok(ON_EVERY_KERNEL)
        }
        made => Ok(made.map(|_| most)?),
    }
}

/// Bytes that are never zero, differ with `length`, and do not repeat at any power of two.
pub fn pattern(length: usize) -> Vec<u8> {
    const PERIOD: usize = 251;
    (0..length).map(|i| ((i + length) % PERIOD + 1) as u8).collect()
}

/// A registered copy of `bytes`.
pub fn holding(pd: &ProtectionDomain, bytes: &[u8]) -> Result<Buffer> {
    let mut buffer = pd.buffer(bytes.len().max(1))?;
    buffer.copy_from(bytes)?;
    Ok(buffer)
}

/// What a completion's buffers hold.
pub fn contents(completion: &Completion) -> Vec<u8> {
    let segments = completion.buffer().into_iter().flat_map(Buffer::segments);
    segments.flat_map(|segment| segment.to_vec()).collect()
}

pub fn expect<T: PartialEq + fmt::Debug>(what: &str, found: T, wanted: T) -> Result<()> {
    ensure!(found == wanted, "{what} is {found:?}, not {wanted:?}");
    Ok(())
}

pub fn expect_status(completion: &Completion, wanted: Status) -> Result<()> {
    let (status, code) = (completion.status(), completion.vendor_status());
    ensure!(
        status == wanted,
        "the status is {status:?}, not {wanted:?}: {status} (adapter's code {code})"
    );
    Ok(())
}

pub fn expect_bytes(found: &[u8], wanted: &[u8]) -> Result<()> {
    expect("the data's length", found.len(), wanted.len())?;
    if let Some(at) = (0..found.len()).find(|&at| found[at] != wanted[at]) {
        bail!("byte {at} is {:#04x}, not {:#04x}", found[at], wanted[at]);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use bnxt_re_sim::{Adapter, Profile};

    use super::*;

    #[test]
    fn a_wrong_byte_or_length_fails_a_delivery() {
        let mut pair = Pair::new(&Adapter::new(Profile::P7).open().unwrap()).unwrap();
        let mut error_of = |sent: &[u8]| {
            let result = pair.deliver(Request::send(sent), b"abc");
            result.unwrap_err().to_string()
        };
        assert_eq!(error_of(b"abd"), "byte 2 is 0x64, not 0x63");
        assert_eq!(error_of(b"ab"), "the length is 2, not 3");
    }
}
