//! A descriptor is registered with the runtime once, however often it is awaited.
#![expect(unsafe_code, reason = "stands in for a function of libc, and forks")]

use std::cell::Cell;
use std::os::fd::{AsFd, AsRawFd};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{Builder, Runtime};
use tokio::task::yield_now;
use tokio::time::timeout;

use super::awaiting::{cancel, establish};
use super::*;

thread_local!(static EPOLL_CTLS: Cell<u32> = const { Cell::new(0) });

/// The linker prefers this to libc's.
#[unsafe(no_mangle)]
extern "C" fn epoll_ctl(epoll: i32, verb: i32, fd: i32, event: *mut libc::epoll_event) -> i32 {
    EPOLL_CTLS.set(EPOLL_CTLS.get() + 1);
    // SAFETY: the arguments are passed on as they came.
    unsafe { libc::syscall(libc::SYS_epoll_ctl, epoll, verb, fd, event) as i32 }
}

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// Has `server` sleep on its channel, and a message wake it.
async fn wake(client: &mut End, server: &mut End) {
    let send = async { client.send(b"wake up") };
    let (message, ()) = tokio::join!(biased; timeout(PATIENCE, server.cq.wait_async()), send);
    server.qp.recv.post(0, message.unwrap().unwrap().into_buffer().unwrap()).unwrap();
    while client.cq.poll().unwrap().is_some() {}
}

fn connected(context: &Context) -> (End, End) {
    let (client, server) = (End::new(context), End::new(context));
    let (near, far) = (client.qp.endpoint().unwrap(), server.qp.endpoint().unwrap());
    client.qp.connect(&near, &far).unwrap();
    server.qp.connect(&far, &near).unwrap();
    (client, server)
}

#[tokio::test]
async fn waits_after_the_first_cost_no_epoll_ctl() {
    let context = open();
    let (mut listener, _) = listen(&context);
    let (mut client, mut server) = (End::new(&context), End::new(&context));
    let [mut connection, _other] = establish(&mut listener, &mut client, &mut server).await;
    let (pd, cq) = (context.alloc_pd().unwrap(), context.create_async_cq(256).unwrap());
    let mut qp = cq.create_qp::<Rc>(&pd, |config| config).unwrap();
    qp.with_qp(|qp| qp.connect(&qp.endpoint()?, &qp.endpoint()?)).unwrap();

    let mut counts = Vec::new();
    for _ in 0..100 {
        wake(&mut client, &mut server).await;
        cancel(listener.next_request_async()).await;
        cancel(connection.wait_for_end_async()).await;
        cancel(context.async_events().next_async()).await;
        yield_now().await;
        qp.recv.post_empty(0).unwrap();
        qp.send.post(Request::send(b"")).await.unwrap().await.unwrap();
        qp.recv.message().await.unwrap();
        counts.push(EPOLL_CTLS.get());
    }
    assert!(counts[0] > 0 && counts[0] == counts[99], "{counts:?}");
}

#[tokio::test]
async fn a_descriptor_that_has_been_awaited_can_still_be_registered_by_the_program() {
    let (mut client, mut server) = connected(&open());
    wake(&mut client, &mut server).await;
    let fd = server.cq.channel().unwrap().as_fd().as_raw_fd();
    // SAFETY: the channel outlives it.
    let _own = unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }.unwrap();
    wake(&mut client, &mut server).await;
}

#[test]
fn a_cq_can_be_awaited_on_one_runtime_after_another() {
    let (mut client, mut server) = connected(&open());
    let lasting = runtime();
    for _ in 0..3 {
        lasting.block_on(wake(&mut client, &mut server));
        runtime().block_on(wake(&mut client, &mut server));
    }
}

#[test]
fn a_forked_child_that_drops_a_cq_leaves_it_registered_for_its_parent() {
    let ((mut client, mut server), runtime) = (connected(&open()), runtime());
    runtime.block_on(wake(&mut client, &mut server));
    let mut status = -1;
    // SAFETY: the child only drops its copies, and leaves without running the test harness.
    unsafe {
        match libc::fork() {
            0 => {
                drop(server);
                libc::_exit(0)
            }
            child => libc::waitpid(child, &raw mut status, 0),
        };
    }
    assert_eq!(status, 0);
    let before = std::time::Instant::now();
    runtime.block_on(wake(&mut client, &mut server));
    assert!(before.elapsed() < PATIENCE, "only the time-out woke the task");
}
