use std::pin::pin;
use std::task::Poll;

use bnxt_re::{Connection, QpState, Status};
use tokio::time::timeout;

use super::*;

/// Starts `future`, which must then have to wait, and cancels it.
pub async fn cancel(future: impl Future) {
    let mut future = pin!(future);
    let waits = std::future::poll_fn(|task| Poll::Ready(future.as_mut().poll(task).is_pending()));
    assert!(waits.await);
}

pub async fn establish(
    listener: &mut Listener,
    client: &mut End,
    server: &mut End,
) -> [Connection; 2] {
    let address = listener.local_addr();
    let serve = async {
        loop {
            let request = listener.next_request_async().await.unwrap();
            if request.private_data().starts_with(b"knock") {
                return request.accept_async(&mut server.qp, b"").await;
            }
        }
    };
    let both = async { tokio::try_join!(client.qp.connect_to_async(address, b"knock"), serve) };
    timeout(PATIENCE, both).await.unwrap().unwrap().into()
}

async fn receive(cq: &mut CompletionQueue) -> Vec<u8> {
    let completion = timeout(PATIENCE, cq.wait_async()).await.unwrap().unwrap();
    completion.into_buffer().unwrap().to_vec()
}

#[tokio::test]
async fn spawned_tasks_connect_exchange_and_part_on_one_thread() {
    let context = open();
    let (mut listener, address) = listen(&context);
    let (mut client, mut server) = (End::new(&context), End::new(&context));
    let serving = tokio::spawn(async move {
        let request = listener.next_request_async().await.unwrap();
        let mut connection = request.accept_async(&mut server.qp, b"").await.unwrap();
        let question = receive(&mut server.cq).await;
        server.send(&question.to_ascii_uppercase());
        connection.wait_for_end_async().await.unwrap();
    });
    let calling = tokio::spawn(async move {
        let _connection = client.qp.connect_to_async(address, b"").await.unwrap();
        client.send(b"echo");
        receive(&mut client.cq).await
    });
    assert_eq!(timeout(PATIENCE, calling).await.unwrap().unwrap(), b"ECHO");
    timeout(PATIENCE, serving).await.unwrap().unwrap();
}

#[tokio::test]
async fn cancelled_waits_lose_no_request_completion_or_end() {
    let context = open();
    let (mut listener, _) = listen(&context);
    let (mut client, mut server) = (End::new(&context), End::new(&context));
    cancel(listener.next_request_async()).await;
    let [calling, mut called] = establish(&mut listener, &mut client, &mut server).await;

    for round in 0..100 {
        cancel(server.cq.wait_async()).await;
        client.qp.send.post(Request::send(&[round])).unwrap();
        assert_eq!(receive(&mut server.cq).await, [round]);
        client.cq.wait_async().await.unwrap().check().unwrap();
        let buffer = server.qp.pd().buffer(1).unwrap();
        server.qp.recv.post(0, buffer).unwrap();
    }

    cancel(called.wait_for_end_async()).await;
    drop(calling);
    timeout(PATIENCE, called.wait_for_end_async()).await.unwrap().unwrap();
}

#[tokio::test]
async fn a_cancelled_connect_leaves_the_qp_ready_for_the_next() {
    let context = open();
    let (mut listener, address) = listen(&context);
    let (mut client, mut server) = (End::new(&context), End::new(&context));
    cancel(client.qp.connect_to_async(address, b"never mind")).await;
    assert_eq!(client.qp.query().unwrap().state, QpState::Init);

    let _connections = establish(&mut listener, &mut client, &mut server).await;
    client.send(b"second try");
    assert_eq!(receive(&mut server.cq).await, b"second try");
}

#[tokio::test]
async fn a_cancelled_accept_does_not_leave_the_client_waiting() {
    let context = open();
    let (mut listener, address) = listen(&context);
    let (mut client, mut server) = (End::new(&context), End::new(&context));
    let serve = async {
        let request = listener.next_request_async().await.unwrap();
        cancel(request.accept_async(&mut server.qp, b"")).await;
    };
    let (outcome, ()) = tokio::join!(client.qp.connect_to_async(address, b""), serve);
    assert_eq!(outcome.unwrap_err().errno(), libc::ECONNABORTED);
}

#[tokio::test]
async fn a_post_to_a_failed_qp_wakes_the_task_that_awaits_its_cq() {
    let End { mut qp, mut cq } = End::new(&open());
    qp.send.abort().unwrap();
    assert_eq!(cq.wait_async().await.unwrap().status(), Status::Flushed);
    for id in 1..10 {
        let post = async { qp.send.post(Request::send(b"marker").id(id)).unwrap() };
        let (woken, ()) = tokio::join!(biased; timeout(PATIENCE, cq.wait_async()), post);
        let marker = woken.unwrap().unwrap();
        assert_eq!((marker.id(), marker.status()), (id, Status::Flushed));
    }
}

#[tokio::test]
async fn a_cq_without_a_channel_cannot_be_awaited() {
    let error = open().create_cq(1).unwrap().wait_async().await.unwrap_err();
    assert_eq!(error.to_string(), "wait_async: the CQ was not made on a completion channel");
}

#[tokio::test]
async fn an_async_event_wakes_its_task_and_outlasts_a_cancelled_wait() {
    let adapter = Adapter::new(Profile::P7);
    let context = adapter.open().unwrap();
    let events = context.async_events();
    cancel(events.next_async()).await;
    let unplug = async { adapter.controls().set_port_up(false) };
    let (event, ()) = tokio::join!(biased; timeout(PATIENCE, events.next_async()), unplug);
    assert_eq!(event.unwrap().unwrap(), bnxt_re::AsyncEvent::PortError);
}
