//! A key-value store and its clients, in safe Rust, with no copy of a value.
//!
//! `cargo run --features tokio --example kv_store`. In a crate of its own it needs `bnxt-re` with
//! the feature `tokio`, `bnxt-re-sim`, and `tokio` with `macros`.
//!
//! A client sends a small command that names its memory. For a PUT the server reads the value into
//! its arena, and for a GET it writes the value from there. It answers with the value's length.
#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use bnxt_re::{
    Access, Arena, AsyncCompletionQueue, AsyncQueuePair, Buffer, ConnectRequest, Connection,
    FrozenBuffer, Listener, ProtectionDomain, Rc, Remote, Request, SharedRecvQueue,
};
use bnxt_re_sim::{Adapter, Profile};
use tokio::task::{JoinSet, yield_now};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const MIB: usize = 1 << 20;
const LARGEST: usize = 64 * MIB;
/// Values move in pieces, so that a large one does not hold up the other clients.
const PIECE: usize = MIB;
const GET: u32 = 0;
const PUT: u32 = 1;

/// What a client sends, with GET or PUT as the immediate.
struct Command {
    key: u64,
    length: usize,
    place: Remote,
}

impl Command {
    fn to_bytes(&self) -> Vec<u8> {
        let words = [self.key, self.length as u64, self.place.address, self.place.rkey.into()];
        words.map(u64::to_be_bytes).concat()
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let words: [[u8; 8]; 4] = bytes.as_chunks().0.try_into()?;
        let [key, length, address, rkey] = words.map(u64::from_be_bytes);
        let place = Remote { address, rkey: rkey.try_into()? };
        Ok(Self { key, length: length.try_into()?, place })
    }
}

struct Server {
    pd: ProtectionDomain,
    cq: AsyncCompletionQueue,
    commands: SharedRecvQueue,
    arena: Arena<Vec<u8>>,
    /// A value that is replaced goes back to the arena when the last GET of it is done.
    values: Mutex<HashMap<u64, FrozenBuffer>>,
}

impl Server {
    fn new(pd: ProtectionDomain) -> Result<Self> {
        let commands = pd.create_srq(16, 1)?;
        pd.buffers(16, 32)?.into_iter().try_for_each(|buffer| commands.post(0, buffer))?;
        let arena = pd.create_arena(vec![0; 3 * LARGEST], Access::LOCAL_WRITE)?;
        let cq = pd.context().create_async_cq(1024)?;
        Ok(Self { pd, cq, commands, arena, values: Mutex::default() })
    }

    /// Serves this many clients, each in a task of its own, until all have left.
    async fn run(self: Arc<Self>, mut listener: Listener, clients: usize) -> Result {
        let mut sessions = JoinSet::new();
        for _ in 0..clients {
            let (server, request) = (self.clone(), listener.next_request_async().await?);
            sessions.spawn(async move {
                if let Err(error) = server.session(request).await {
                    println!("server: dropped a client: {error}");
                }
            });
        }
        sessions.join_all().await;
        Ok(())
    }

    /// Whatever is in flight when this ends goes back to the arena, once the adapter is done with it.
    async fn session(&self, request: ConnectRequest) -> Result {
        let mut qp = self.cq.create_qp(&self.pd, |config| config.srq(&self.commands))?;
        let mut connection = qp.accept(request, b"").await?;
        tokio::select! {
            failure = self.answer(&mut qp) => failure,
            end = connection.wait_for_end_async() => Ok(end?),
        }
    }

    async fn answer(&self, qp: &mut AsyncQueuePair<Rc>) -> Result {
        loop {
            let message = qp.recv.message().await?;
            let (verb, buffer) = (message.immediate(), message.into_buffer().ok_or("no buffer")?);
            let command = Command::parse(&buffer);
            self.commands.post(0, buffer)?;
            let length = match verb {
                Some(GET) => self.get(qp, command?).await?,
                Some(PUT) => self.put(qp, command?).await?,
                _ => return Err("unknown command".into()),
            };
            qp.send.post(Request::send_with_immediate(b"", length as u32)).await?;
        }
    }

    /// Returns 0 if there is no such value, or the client has no room for it.
    async fn get(&self, qp: &AsyncQueuePair<Rc>, command: Command) -> Result<usize> {
        let value = self.values.lock().unwrap().get(&command.key).cloned();
        let Some(value) = value.filter(|value| value.len() <= command.length) else { return Ok(0) };
        for start in (0..value.len()).step_by(PIECE) {
            let piece = value.slice(start..value.len().min(start + PIECE))?;
            let write = Request::write(piece, command.place.offset(start as u64));
            qp.send.post(write).await?.await?.check()?;
        }
        Ok(value.len())
    }

    /// Returns 0 if the arena has no room.
    async fn put(&self, qp: &AsyncQueuePair<Rc>, command: Command) -> Result<usize> {
        let Ok(mut value) = self.arena.buffer(command.length) else { return Ok(0) };
        for start in (0..command.length).step_by(PIECE) {
            value.set_range(start..command.length.min(start + PIECE))?;
            let read = Request::read(value, command.place.offset(start as u64));
            let completion = qp.send.post(read).await?.await?;
            completion.check()?;
            value = completion.into_buffer().ok_or("no buffer")?;
        }
        value.set_range(..)?;
        self.values.lock().unwrap().insert(command.key, value.freeze());
        Ok(command.length)
    }
}

struct Client {
    pd: ProtectionDomain,
    qp: AsyncQueuePair<Rc>,
    connection: Connection,
}

impl Client {
    async fn connect(adapter: &Adapter, server: SocketAddr) -> Result<Self> {
        let context = adapter.open()?;
        let pd = context.alloc_pd()?;
        let mut qp = context.create_async_cq(256)?.create_qp(&pd, |config| config)?;
        Ok(Self { connection: qp.connect_to(server, b"").await?, pd, qp })
    }

    async fn call(&mut self, verb: u32, command: Command) -> Result<usize> {
        self.qp.recv.post_empty(0)?;
        let bytes = command.to_bytes();
        self.qp.send.post_inline(Request::send_with_immediate(&bytes[..], verb)).await?;
        let answer = tokio::select! {
            answer = self.qp.recv.message() => answer?,
            _ = self.connection.wait_for_end_async() => return Err("the server has gone".into()),
        };
        Ok(answer.immediate().filter(|&length| length > 0).ok_or("the server refuses")? as usize)
    }

    async fn put(&mut self, key: u64, value: &FrozenBuffer) -> Result {
        self.call(PUT, Command { key, length: value.len(), place: value.remote()? }).await?;
        Ok(())
    }

    async fn get(&mut self, key: u64, into: Buffer) -> Result<Buffer> {
        let (length, lent) = (into.len(), into.lend()?);
        let length = self.call(GET, Command { key, length, place: lent.remote() }).await?;
        let mut value = lent.reclaim()?;
        value.set_len(length)?;
        Ok(value)
    }

    /// A value whose bytes depend on `seed` and on their place.
    fn make_value(&self, seed: u64, length: usize) -> Result<FrozenBuffer> {
        let mut value = self.pd.buffer(length)?;
        for (index, word) in (1_u64..).zip(value.chunks_mut(8)) {
            let bytes = (index + (seed << 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_be_bytes();
            word.copy_from_slice(&bytes[..word.len()]);
        }
        Ok(value.freeze())
    }

    async fn verify(&mut self, key: u64, expected: &[u8]) -> Result {
        let found = self.get(key, self.pd.buffer(expected.len())?).await?;
        assert!(*found == *expected, "key {key} has the wrong bytes");
        println!("key {key}: {} bytes verified", found.len());
        Ok(())
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    // On hardware, each end opens `bnxt_re::Device::list()?[0]`.
    let adapter = Adapter::new(Profile::P7);
    let context = adapter.open()?;
    let listener = context.listen("127.0.0.1:0".parse()?)?;
    let address = listener.local_addr();
    let server = Arc::new(Server::new(context.alloc_pd()?)?);
    let serving = tokio::spawn(server.clone().run(listener, 5));

    // Three clients at once each store two values under a key, and fetch them again.
    let mut clients = JoinSet::<Result>::new();
    for (key, lengths) in [(1, [4096, 1]), (2, [MIB + 1, 5_000_000]), (3, [100, LARGEST])] {
        let mut client = Client::connect(&adapter, address).await?;
        clients.spawn(async move {
            for length in lengths {
                let value = client.make_value(key + length as u64, length)?;
                client.put(key, &value).await?;
                client.verify(key, &value).await?;
            }
            Ok(())
        });
    }
    clients.join_all().await.into_iter().collect::<Result>()?;

    // A client dies a thousand packets into a PUT. The key keeps the value that it had.
    let mut doomed = Client::connect(&adapter, address).await?;
    let (value, controls) = (doomed.make_value(0, LARGEST)?, adapter.controls());
    let death = controls.packets_sent() + 1000;
    tokio::select! {
        outcome = doomed.put(2, &value) => panic!("the PUT was over too soon: {outcome:?}"),
        () = async { while controls.packets_sent() < death { yield_now().await } } => {}
    }
    drop((doomed, value));
    println!("a client has died in mid-transfer");
    let mut witness = Client::connect(&adapter, address).await?;
    witness.verify(2, &witness.make_value(2 + 5_000_000, 5_000_000)?).await?;
    drop(witness);

    serving.await??;
    server.values.lock().unwrap().clear();
    assert_eq!(server.arena.available(), server.arena.size(), "the arena has lost memory");
    println!("the arena is whole again");
    Ok(())
}
