//! Async QPs: a future for each request, and a stream of messages.
#![forbid(unsafe_code)]

use std::future::poll_fn;
use std::mem::forget;
use std::pin::Pin;
use std::sync::{Arc, Mutex};

use bnxt_re::{
    Access, AsyncCompletionQueue, AsyncQueuePair, Buffer, Completion, CompletionFuture, Data,
    ExposedMemory, ProtectionDomain, Remote, SharedRecvQueue, Status, Ud,
};
use futures_core::Stream;
use tokio::task::{JoinSet, yield_now};
use tokio::time::timeout;

use super::awaiting::cancel;
use super::*;

type Qp = AsyncQueuePair<Rc>;

struct Rig {
    adapter: Adapter,
    pd: ProtectionDomain,
    cq: AsyncCompletionQueue,
    window: ExposedMemory,
}

impl Rig {
    fn new() -> Self {
        Self::on(Profile::P7)
    }

    fn on(profile: Profile) -> Self {
        let adapter = Adapter::new(profile);
        let context = adapter.open().unwrap();
        let (pd, cq) = (context.alloc_pd().unwrap(), context.create_async_cq(4096).unwrap());
        let window = pd.expose(4096, Access::REMOTE_READ | Access::REMOTE_WRITE).unwrap();
        Self { adapter, pd, cq, window }
    }

    fn qp(&self, srq: Option<&SharedRecvQueue>) -> Qp {
        let configure = |config: QpConfig| srq.into_iter().fold(config.depths(4, 4), QpConfig::srq);
        self.cq.create_qp(&self.pd, configure).unwrap()
    }

    /// Two connected QPs, of which the second may have an SRQ.
    fn pair(&self, srq: Option<&SharedRecvQueue>) -> (Qp, Qp) {
        let (one, other) = (self.qp(None), self.qp(srq));
        let [near, far] = [&one, &other].map(|it| it.with_qp(QueuePair::endpoint).unwrap());
        one.with_qp(|qp| qp.connect(&near, &far)).unwrap();
        other.with_qp(|qp| qp.connect(&far, &near)).unwrap();
        (one, other)
    }

    fn srq(&self) -> SharedRecvQueue {
        let srq = self.pd.create_srq(8, 1).unwrap();
        (0..srq.room()).for_each(|_| srq.post(0, self.buffer(0)).unwrap());
        srq
    }

    /// Eight bytes, by which a test knows the buffer again.
    fn buffer(&self, mark: u8) -> Buffer {
        let mut buffer = self.pd.buffer(8).unwrap();
        buffer.fill(mark);
        buffer
    }

    fn write(&self, mark: u8) -> Request<Rc, Buffer> {
        Request::write(self.buffer(mark), self.window.remote())
    }

    /// A way to ask for the marks of the buffers that have been unclaimed, sorted.
    fn collect_unclaimed(&self) -> impl Fn() -> Vec<u8> + use<> {
        let marks = Arc::new(Mutex::new(Vec::new()));
        let seen = marks.clone();
        self.cq.on_unclaimed(move |mut buffer| {
            buffer.set_len(1).unwrap();
            let mut marks = marks.lock().unwrap();
            marks.push(buffer[0]);
            marks.sort_unstable();
        });
        move || seen.lock().unwrap().clone()
    }

    /// Pauses the adapter, and posts writes until the send queue is full.
    async fn fill(&self, qp: &Qp) -> Vec<CompletionFuture> {
        self.adapter.controls().pause();
        let mut posted = Vec::new();
        for mark in 0..qp.with_qp(|qp| qp.send.room()) {
            posted.push(qp.send.post(self.write(mark as u8)).await.unwrap());
        }
        posted
    }
}

async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::select! {
        biased;
        () = tokio::time::sleep(PATIENCE) => panic!("it never woke"),
        output = future => output,
    }
}

async fn outcome(qp: &Qp, request: Request<Rc, impl Data>) -> Completion {
    soon(soon(qp.send.post(request)).await.unwrap()).await.unwrap()
}

async fn next(qp: &mut Qp) -> Option<Completion> {
    soon(poll_fn(|task| Pin::new(&mut qp.recv).poll_next(task))).await
}

#[track_caller]
fn says<T>(outcome: Result<T, impl ToString>, words: &str) {
    let message = outcome.err().expect("it is refused").to_string();
    assert!(message.contains(words), "{message}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn many_tasks_on_small_queues_of_one_cq_each_get_their_own_completions() {
    for &profile in Profile::ALL {
        let (rig, mut tasks) = (Rig::on(profile), JoinSet::new());
        let bytes: Vec<u8> = (0..=u8::MAX).flat_map(|mark| [mark; 8]).collect();
        rig.window.write_at(0, &bytes).unwrap();
        let pairs = [(); 4].map(|()| rig.pair(None));
        for mark in 0..64 {
            let send = pairs[usize::from(mark % 4)].0.send.clone();
            let place = rig.window.remote().offset(8 * u64::from(mark));
            let buffers = rig.pd.buffers(20, 8).unwrap();
            tasks.spawn(async move {
                let mut posted = Vec::new();
                for (id, buffer) in (0..).zip(buffers) {
                    let read = Request::read(buffer, place).id(id).unsignaled();
                    posted.push((id, send.post(read).await.unwrap()));
                }
                for (id, read) in posted.into_iter().rev() {
                    let completion = read.await.unwrap();
                    assert_eq!((completion.id(), completion.status()), (id, Status::Success));
                    assert_eq!(*completion.into_buffer().unwrap(), [mark; 8]);
                }
            });
        }
        soon(tasks.join_all()).await;
        assert_eq!(rig.adapter.violations(), []);
    }
}

#[tokio::test]
async fn tasks_get_room_in_the_order_in_which_they_began_to_wait() {
    let rig = Rig::new();
    let (near, mut far) = rig.pair(None);
    let _posted = rig.fill(&near).await;
    for number in 0..4 {
        let send = near.send.clone();
        far.recv.post_empty(0).unwrap();
        tokio::spawn(async move { send.post(Request::send_with_immediate(b"", number)).await });
        yield_now().await;
    }
    rig.adapter.controls().resume();
    for number in 0..4 {
        assert_eq!(next(&mut far).await.unwrap().immediate(), Some(number));
    }
}

#[tokio::test]
async fn a_refused_request_comes_back_and_takes_neither_room_nor_a_completion() {
    let (rig, foreign) = (Rig::new(), Rig::new());
    let (near, _far) = rig.pair(None);
    for mark in 0..20 {
        let refusal = soon(near.send.post(foreign.write(mark))).await.unwrap_err();
        assert_eq!(*refusal.value, [mark; 8]);
    }
    says(near.send.post_inline(Request::send(&vec![0; 5000][..])).await, "inline");
    says(rig.qp(None).send.post(rig.write(0)).await, "RTS");
    assert_eq!(outcome(&near, rig.write(7).id(7)).await.id(), 7);
}

#[tokio::test]
async fn a_future_that_is_dropped_at_any_stage_gives_up_its_buffer_once() {
    let rig = Rig::new();
    let ((near, _far), unclaimed) = (rig.pair(None), rig.collect_unclaimed());
    let mut posted = rig.fill(&near).await;
    let count = posted.len() as u8;
    drop(near.send.post(rig.write(200)));
    cancel(near.send.post(rig.write(201))).await;
    let completed_unseen = posted.pop();
    drop(posted);
    yield_now().await;
    assert_eq!(unclaimed(), [200, 201], "the adapter still has the rest");

    rig.adapter.controls().resume();
    outcome(&near, rig.write(202)).await.check().unwrap();
    drop(completed_unseen);
    assert_eq!(unclaimed(), (0..count).chain([200, 201]).collect::<Vec<_>>());
}

#[tokio::test]
async fn an_arena_gets_no_buffer_back_while_the_adapter_may_write_to_it() {
    let rig = Rig::new();
    let (near, _far) = rig.pair(None);
    let arena = rig.pd.create_arena(vec![0; 16], Access::LOCAL_WRITE).unwrap();
    let read = || near.send.post(Request::read(arena.buffer(8).unwrap(), rig.window.remote()));
    rig.window.write_at(0, &[1; 8]).unwrap();
    rig.adapter.controls().pause();
    drop(read().await.unwrap());
    forget(read().await.unwrap());
    yield_now().await;
    assert_eq!(arena.available(), 0);

    rig.adapter.controls().resume();
    outcome(&near, rig.write(0)).await.check().unwrap();
    assert_eq!(*arena.buffer(8).unwrap(), [1; 8]);
    says(arena.close(), "8 bytes");
}

#[tokio::test]
async fn a_peer_that_writes_after_its_qp_is_dropped_changes_no_buffer() {
    let rig = Rig::new();
    let ((near, far), unclaimed) = (rig.pair(None), rig.collect_unclaimed());
    rig.window.write_at(0, &[9; 8]).unwrap();
    far.recv.post(0, rig.buffer(1)).unwrap();
    rig.adapter.controls().pause();
    let late = near.send.post(Request::send(&[9; 8])).await.unwrap();
    let read = far.send.post(Request::read(rig.buffer(2), rig.window.remote())).await.unwrap();
    drop(far);
    let read = soon(read).await.unwrap();
    assert_eq!((read.status(), unclaimed()), (Status::Flushed, vec![1]));

    rig.adapter.controls().resume();
    assert_eq!(soon(late).await.unwrap().status(), Status::RetryExceeded);
    assert_eq!(*read.into_buffer().unwrap(), [2; 8]);
}

#[tokio::test]
async fn a_forgotten_half_keeps_its_qp_and_its_buffers() {
    let rig = Rig::new();
    let ((near, far), unclaimed) = (rig.pair(None), rig.collect_unclaimed());
    far.recv.post(0, rig.buffer(0)).unwrap();
    forget(far.recv);
    drop((far.send, rig.cq, rig.pd));
    outcome(&near, Request::send(b"anyone?")).await.check().unwrap();
    assert_eq!(unclaimed(), []);
}

#[tokio::test]
async fn dropping_a_qp_reports_what_has_succeeded_and_frees_everything() {
    let rig = Rig::new();
    let (near, far) = rig.pair(None);
    let written = near.send.post(rig.write(1)).await.unwrap();
    let adapter = rig.adapter.clone();
    drop((near, far, rig));
    written.await.unwrap().check().unwrap();
    soon(async {
        while adapter.controls().live_objects() > 0 {
            yield_now().await;
        }
    })
    .await;
}

#[tokio::test]
async fn a_failure_wakes_every_waiter_and_names_its_cause() {
    let rig = Rig::new();
    let ((mut near, _far), unclaimed) = (rig.pair(None), rig.collect_unclaimed());
    near.recv.post(0, rig.buffer(100)).unwrap();
    rig.adapter.controls().pause();
    let nowhere = Remote { rkey: 0, ..rig.window.remote() };
    let bad = near.send.post(Request::write(b"lost", nowhere)).await.unwrap();
    let rest = rig.fill(&near).await;
    let (message, waiting, ()) = tokio::join!(
        biased;
        soon(near.recv.message()),
        soon(near.send.post(rig.write(50))),
        async { rig.adapter.controls().resume() },
    );
    says(message, "the QP has failed: the remote key");
    assert_eq!(*waiting.unwrap_err().value, [50; 8]);
    assert_eq!(bad.await.unwrap().status(), Status::RemoteAccess);
    for (mark, write) in (0..).zip(rest) {
        let completion = soon(write).await.unwrap();
        assert_eq!((completion.status(), completion.buffer().unwrap()[0]), (Status::Flushed, mark));
    }
    says(near.recv.post(0, rig.buffer(0)), "has failed");
    assert!(next(&mut near).await.is_none());
    drop(near);
    assert_eq!(unclaimed(), [100]);
}

#[tokio::test]
async fn an_abort_ends_the_stream_after_the_messages_that_have_arrived() {
    let rig = Rig::new();
    let srq = rig.srq();
    let (near, mut far) = rig.pair(Some(&srq));
    near.send.post(Request::send(b"goodbye")).await.unwrap();
    far.send.abort().unwrap();
    assert_eq!(*next(&mut far).await.unwrap().into_buffer().unwrap(), *b"goodbye");
    says(far.recv.message().await, "aborted");
}

#[tokio::test]
async fn the_stream_of_an_idle_qp_on_an_srq_ends_however_it_fails() {
    let failures: [fn(&Rig, &Qp); 2] = [
        |_, qp| qp.with_qp(|qp| qp.send.abort()).unwrap(),
        |rig, qp| {
            rig.adapter.controls().fail_qp(qp.number());
            rig.pd.context().async_events().next(PATIENCE).unwrap().unwrap();
        },
    ];
    for fail in failures {
        let rig = Rig::new();
        let (_near, mut far) = rig.pair(Some(&rig.srq()));
        yield_now().await;
        fail(&rig, &far);
        says(soon(far.recv.message()).await, "has failed");
    }
}

#[tokio::test]
async fn first_messages_that_overtake_accept_reach_their_own_qps() {
    let rig = Rig::new();
    let (srq, (mut listener, address)) = (rig.srq(), listen(rig.pd.context()));
    let (mut accepting, mut clients) = (Vec::new(), Vec::new());
    for mark in 0..4 {
        let (mut client, mut server) = (rig.qp(None), rig.qp(Some(&srq)));
        let calling = tokio::spawn(async move {
            let connection = client.connect_to(address, b"").await.unwrap();
            outcome(&client, Request::send(&[mark])).await.check().unwrap();
            (client, connection)
        });
        let request = soon(listener.next_request_async()).await.unwrap();
        let mut accept = Box::pin(async move { (server.accept(request, b"").await, server) });
        cancel(&mut accept).await;
        clients.push(soon(calling).await.unwrap());
        accepting.push((mark, accept));
    }
    for (mark, accept) in accepting.into_iter().rev() {
        let (_connection, mut server) = soon(accept).await;
        assert_eq!(*next(&mut server).await.unwrap().into_buffer().unwrap(), [mark]);
        cancel(server.recv.message()).await;
    }
}

#[tokio::test]
async fn unread_messages_go_back_to_the_srq_and_never_to_a_qp_with_the_same_number() {
    let rig = Rig::new();
    let srq = rig.srq();
    for _ in 0..3 * srq.depth() {
        rig.adapter.controls().set_next_qp_number(500);
        let (near, mut far) = rig.pair(Some(&srq));
        yield_now().await;
        cancel(far.recv.message()).await;
        outcome(&near, Request::send(b"handed")).await.check().unwrap();
        near.send.post(Request::send(b"in CQ")).await.unwrap();
        assert_eq!((near.number(), far.number()), (500, 501));
        drop(far);
        assert_eq!(srq.room(), 0);
    }
}

#[tokio::test]
async fn an_empty_receive_that_is_never_read_goes_back_to_the_srq() {
    let rig = Rig::new();
    let srq = rig.pd.create_srq(8, 1).unwrap();
    (0..srq.room()).for_each(|_| srq.post_empty(0).unwrap());
    let (near, far) = rig.pair(Some(&srq));
    outcome(&near, Request::send(b"")).await.check().unwrap();
    drop(far);
    assert_eq!(srq.room(), 0);
}

#[tokio::test]
async fn a_handler_that_panics_ends_the_cq_and_not_the_process() {
    let rig = Rig::new();
    let mut qp: Qp = rig.cq.create_qp(&rig.pd, |config| config.depths(200, 1)).unwrap();
    qp.with_qp(|qp| qp.connect(&qp.endpoint()?, &qp.endpoint()?)).unwrap();
    rig.cq.on_unclaimed(|_| panic!("the handler's own fault"));
    drop(rig.fill(&qp).await);
    rig.adapter.controls().resume();
    says(soon(qp.recv.message()).await, "panicked");
    rig.cq.on_unclaimed(drop);
}

#[tokio::test]
async fn a_datagram_that_is_too_long_does_not_end_the_stream() {
    let rig = Rig::new();
    let mut qp = rig.cq.create_qp::<Ud>(&rig.pd, |config| config).unwrap();
    qp.with_qp(|qp| qp.activate(7)).unwrap();
    let context = rig.pd.context();
    let route = context.route_to(context.routable_gid().unwrap().gid).unwrap();
    let way = rig.pd.create_ah(&route).unwrap();
    for (bytes, status) in [(&[0; 9][..], Status::LocalLength), (&[0; 8], Status::Success)] {
        qp.recv.post(0, rig.pd.buffer(Completion::GRH_BYTES + 8).unwrap()).unwrap();
        qp.send.post(Request::datagram(bytes, &way, qp.number(), 7)).await.unwrap();
        assert_eq!(soon(qp.recv.message()).await.unwrap().status(), status);
    }
}

#[tokio::test]
async fn a_qp_that_could_overflow_the_cq_or_completes_elsewhere_is_refused() {
    let rig = Rig::new();
    let srq = rig.pd.create_srq(3000, 1).unwrap();
    let large = || rig.cq.create_qp::<Rc>(&rig.pd, |config| config.depths(1000, 1000));
    let sharing = [rig.qp(Some(&srq)), rig.qp(Some(&srq))];
    says(large(), "the CQ depth that its QPs need");
    drop(sharing);
    large().unwrap();

    let other = rig.pd.context().create_cq(8).unwrap();
    says(rig.cq.create_qp::<Rc>(&rig.pd, |config| config.recv_cq(&other)), "both queues");
}

#[tokio::test]
async fn a_removed_device_fails_every_future_and_the_buffers_come_back() {
    let rig = Rig::new();
    let ((mut near, _far), unclaimed) = (rig.pair(None), rig.collect_unclaimed());
    let posted = rig.fill(&near).await;
    let marks: Vec<_> = (0..posted.len() as u8).collect();
    rig.adapter.controls().remove_device();
    for write in posted {
        says(soon(write).await, "removed");
    }
    says(near.recv.message().await, "removed");
    says(near.send.post(Request::send(b"")).await, "removed");
    drop(near);
    assert_eq!(unclaimed(), marks);
}

#[tokio::test]
async fn the_handler_may_use_and_drop_a_qp() {
    let rig = Rig::new();
    let ((near, far), (other, _peer)) = (rig.pair(None), rig.pair(None));
    let kept = Arc::new(Mutex::new(Some(other)));
    let taken = kept.clone();
    rig.cq.on_unclaimed(move |buffer| {
        let other = taken.lock().unwrap().take();
        other.inspect(|qp| qp.recv.post(0, buffer).unwrap());
    });
    far.recv.post(0, rig.buffer(0)).unwrap();
    drop((near, far));
    assert!(kept.lock().unwrap().is_none());
}

#[test]
fn no_runtime_or_one_that_has_shut_down_is_an_error_and_not_a_hang() {
    says(open().create_async_cq(8), "runtime");
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (rig, pair, posted) = runtime().block_on(async {
        let rig = Rig::new();
        let pair = rig.pair(None);
        let posted = rig.fill(&pair.0).await;
        (rig, pair, posted)
    });
    runtime().block_on(async {
        for write in posted {
            says(timeout(PATIENCE, write).await.unwrap(), "shut down");
        }
        says(pair.0.send.post(rig.write(0)).await, "shut down");
        says(rig.cq.create_qp::<Rc>(&rig.pd, |config| config), "shut down");
    });
}
