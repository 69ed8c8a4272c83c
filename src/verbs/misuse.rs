//! Misuse of the safe API that must not compile.
//!
//! Stable Rust does not check the error's code, so each has a twin that compiles, and differs only
//! in the part that is at fault.

macro_rules! program {
    ($body:expr) => {
        concat!(
            "use bnxt_re::*;\n",
            "fn send_to_thread(_: impl Send) {}\n",
            "fn case(mut rc: QueuePair<Rc>, mut ud: QueuePair<Ud>, mut cq: CompletionQueue,\n",
            "    mut buffer: Buffer, window: ExposedMemory, way: AddressHandle, list: &[Sge]) {\n",
            "let (pd, place) = (rc.pd().clone(), window.remote());\n",
            $body,
            "\n}\nfn main() {}\n```"
        )
    };
}

macro_rules! misuses {
    ($($name:ident, $code:ident: $wrong:expr, but $right:expr;)*) => {$(
        #[doc = concat!("```compile_fail,", stringify!($code), "\n", program!($wrong))]
        #[doc = concat!("```no_run\n", program!($right))]
        mod $name {}
    )*};
}

misuses! {
    a_posted_buffer_cannot_be_used, E0382:
        "rc.recv.post(0, buffer); buffer.fill(0);",
        but "buffer.fill(0); rc.recv.post(0, buffer);";
    a_slice_cannot_outlive_the_post, E0505:
        "let view = &buffer[..]; rc.recv.post(0, buffer); view.len();",
        but "let view = &buffer[..]; view.len(); rc.recv.post(0, buffer);";
    a_buffer_cannot_be_cloned, E0277:
        "fn twice(_: impl Clone) {} twice(buffer);",
        but "fn twice(_: impl Clone) {} twice(pd);";
    a_buffer_cannot_be_lent_by_reference, E0277:
        "rc.send.post(Request::send(&buffer));",
        but "rc.send.post(Request::send(buffer));";
    a_read_cannot_land_in_a_slice, E0277:
        "rc.send.post(Request::read(&buffer[..], place));",
        but "rc.send.post(Request::write(&buffer[..], place));";
    a_scatter_list_cannot_be_posted_safely, E0277:
        "rc.send.post(Request::send(list));",
        but "unsafe { rc.send.post_raw(Request::send(list)) };";
    a_raw_send_is_unsafe, E0133:
        "rc.send.batch().add_raw(Request::send(list));",
        but "unsafe { rc.send.batch().add_raw(Request::send(list)) };";
    a_raw_receive_is_unsafe, E0133:
        "rc.recv.post_raw(0, list);",
        but "unsafe { rc.recv.post_raw(0, list) };";
    registering_the_callers_memory_is_unsafe, E0133:
        "pd.register(&mut *buffer, Access::all());",
        but "unsafe { pd.register(&mut *buffer, Access::all()) };";
    exposed_memory_yields_no_bytes, E0308:
        "let _: &[u8] = &window;",
        but "let _: &[u8] = &buffer;";
    a_ud_qp_cannot_write, E0308:
        "ud.send.post(Request::write(buffer, place));",
        but "rc.send.post(Request::write(buffer, place));";
    a_ud_send_needs_an_address, E0308:
        "ud.send.post(Request::send(buffer));",
        but "ud.send.post(Request::datagram(buffer, &way, 2, 0));";
    a_queue_has_one_batch_at_a_time, E0499:
        "let batch = rc.send.batch(); rc.send.post(Request::send(buffer)); batch.commit();",
        but "let batch = rc.send.batch(); batch.commit(); rc.send.post(Request::send(buffer));";
    a_qp_cannot_be_reset_during_a_batch, E0499:
        "let batch = rc.send.batch(); rc.reset([&mut cq]); batch.commit();",
        but "let batch = rc.send.batch(); batch.commit(); rc.reset([&mut cq]);";
    a_qp_cannot_be_reset_while_a_half_is_away, E0382:
        "send_to_thread(rc.recv); rc.reset([&mut cq]);",
        but "rc.reset([&mut cq]); send_to_thread(rc.recv);";
    a_qp_cannot_be_reset_while_its_cq_is_polled, E0499:
        "std::thread::scope(|it| { it.spawn(|| cq.poll()); rc.reset([&mut cq]); });",
        but "std::thread::scope(|it| { it.spawn(|| cq.poll()); }); rc.reset([&mut cq]);";
    two_threads_cannot_post_to_one_queue, E0499:
        "let (one, two) = (&mut rc.send, &mut rc.send); send_to_thread((one, two));",
        but "let (one, two) = (&mut rc.send, &mut rc.recv); send_to_thread((one, two));";
    a_frozen_buffer_cannot_be_written, E0596:
        "let mut frozen = buffer.freeze(); frozen.fill(0);",
        but "let mut frozen = buffer.freeze(); frozen.thaw().unwrap().fill(0);";
    a_frozen_buffer_takes_no_read, E0277:
        "rc.send.post(Request::read(buffer.freeze(), place));",
        but "rc.send.post(Request::write(buffer.freeze(), place));";
    a_frozen_buffer_takes_no_receive, E0308:
        "rc.recv.post(0, buffer.freeze());",
        but "rc.recv.post(0, buffer.freeze().thaw().unwrap());";
    a_slice_cannot_outlive_the_thaw, E0505:
        "let it = buffer.freeze(); let view = &it[..]; it.thaw(); view.len();",
        but "let it = buffer.freeze(); let view = &it[..]; view.len(); it.thaw();";
    a_lent_buffer_yields_no_bytes, E0308:
        "let _: &[u8] = &buffer.lend().unwrap();",
        but "let _: &[u8] = &buffer.lend().unwrap().reclaim().unwrap();";
    a_slice_cannot_outlive_the_lending, E0505:
        "let view = &buffer[..]; let _lent = buffer.lend(); view.len();",
        but "let view = &buffer[..]; view.len(); let _lent = buffer.lend();";
    an_arena_cannot_borrow_its_memory, E0597:
        "let mut bytes = [0_u8; 8]; pd.create_arena(&mut bytes, Access::empty());",
        but "let mut bytes = [0_u8; 8]; pd.create_arena(bytes, Access::empty());";
    an_arena_takes_no_memory_that_is_tied_to_a_thread, E0277:
        "struct M<T>(T); impl<T> AsMut<[u8]> for M<T> { fn as_mut(&mut self) -> &mut [u8] { &mut [] } }
        pd.create_arena(M(std::rc::Rc::new(())), Access::empty());",
        but "struct M<T>(T); impl<T> AsMut<[u8]> for M<T> { fn as_mut(&mut self) -> &mut [u8] { &mut [] } }
        pd.create_arena(M(std::sync::Arc::new(())), Access::empty());";
    an_arena_cannot_be_used_once_it_is_closed, E0382:
        "let arena = pd.create_arena(vec![0], Access::empty()).unwrap(); arena.close(); arena.buffer(1);",
        but "let arena = pd.create_arena(vec![0], Access::empty()).unwrap(); arena.buffer(1); arena.close();";
    a_lent_buffer_cannot_be_posted, E0277:
        "rc.send.post(Request::send(buffer.lend().unwrap()));",
        but "rc.send.post(Request::send(buffer.lend().unwrap().reclaim().unwrap()));";
    data_cannot_be_made_up, E0277:
        "struct Own; impl Data for Own {}",
        but "struct Own; trait Data {} impl Data for Own {}";
}

/// As `misuses`, in an async block that has an async CQ `cq` and its QP `qp`.
#[cfg(feature = "tokio")]
macro_rules! async_misuses {
    ($($name:ident, $code:ident: $wrong:literal, but $right:literal;)*) => {
        misuses! {$($name, $code: async_block!($wrong), but async_block!($right);)*}
    };
}

#[cfg(feature = "tokio")]
macro_rules! async_block {
    ($body:literal) => {
        concat!(
            "let cq = pd.context().create_async_cq(1).unwrap();\n",
            "let mut qp = cq.create_qp::<Rc>(&pd, |config| config).unwrap();\n",
            "send_to_thread(async move {",
            $body,
            "});"
        )
    };
}

#[cfg(feature = "tokio")]
async_misuses! {
    a_buffer_cannot_be_used_once_its_future_is_dropped, E0382:
        "drop(qp.send.post(Request::send(buffer)).await); buffer.fill(0);",
        but "buffer.fill(0); drop(qp.send.post(Request::send(buffer)).await);";
    an_async_queue_takes_no_scatter_list, E0277:
        "qp.send.post(Request::read(&[Sge::default()][..], place)).await;",
        but "qp.send.post(Request::read(buffer, place)).await;";
    inline_bytes_cannot_change_while_they_wait_for_room, E0506:
        "let mut bytes = [0]; let post = qp.send.post(Request::send(&bytes)); bytes[0] = 1; post.await;",
        but "let mut bytes = [0]; let post = qp.send.post(Request::send(&bytes)); post.await; bytes[0] = 1;";
    a_completion_is_awaited_once, E0382:
        "let it = qp.send.post(Request::send(buffer)).await.unwrap(); it.await; it.await;",
        but "let it = qp.send.post(Request::send(buffer)).await.unwrap(); it.await;";
    nothing_is_posted_behind_an_async_qps_back, E0596:
        "qp.with_qp(|plain| plain.send.post(Request::send(buffer)));",
        but "qp.with_qp(|plain| plain.send.room());";
    the_plain_qp_cannot_outlive_its_lock, E0521:
        "let mut kept = None; qp.with_qp(|plain| kept = Some(plain));",
        but "let mut kept = None; qp.with_qp(|plain| kept = Some(plain.number()));";
    a_stream_of_messages_has_one_reader, E0499:
        "let (one, two) = (qp.recv.message(), qp.recv.message()); one.await; two.await;",
        but "qp.recv.message().await; qp.recv.message().await;";
    an_async_cq_takes_no_plain_qp, E0308:
        "QpConfig::new(&cq);",
        but "cq.create_qp::<Ud>(&pd, |config| config);";
    the_handler_of_unclaimed_buffers_cannot_borrow, E0373:
        "let count = 0; cq.on_unclaimed(|_| assert_eq!(count, 0));",
        but "let count = 0; cq.on_unclaimed(move |_| assert_eq!(count, 0));";
}
