use bnxt_re::abi::rdma_cm::port_space::{TCP, UDP};
use bnxt_re::abi::rdma_cm::*;
use zerocopy::IntoBytes;

use crate::testing::cm::*;

#[test]
fn a_port_in_use_gives_linuxs_errno_within_and_across_processes() {
    let cases = [
        ("127.0.0.1:7471", "127.0.0.1:7471", Err(libc::EADDRINUSE)),
        ("0.0.0.0:7471", "0.0.0.0:7471", Err(libc::EADDRNOTAVAIL)),
        ("0.0.0.0:7471", "127.0.0.1:7471", Err(libc::EADDRNOTAVAIL)),
        ("[::]:7471", "127.0.0.1:7471", Err(libc::EADDRNOTAVAIL)),
        ("0.0.0.0:7471", "[::1]:7471", Err(libc::EADDRNOTAVAIL)),
        ("192.0.2.1:7471", "127.0.0.1:7471", Ok(())),
        ("127.0.0.1:7471", "127.0.0.1:7472", Ok(())),
    ];
    for (first, second, expected) in cases {
        for rival in 0..2 {
            let mut processes = processes::<2>();
            let listener = processes[0].listen(TCP, first, 0);
            let id = processes[rival].create(TCP);
            assert_eq!(processes[rival].bind(id, second), expected, "{second} after {first}");

            processes[0].destroy(listener);
            processes[rival].listen(TCP, first, 0);
            processes[rival].listen(UDP, first, 0);
        }
    }
}

#[test]
fn a_request_goes_to_the_process_that_listens_on_its_address() {
    let [mut client, mut inner, mut outer] = processes();
    inner.listen(TCP, "127.0.0.1:7471", 0);
    outer.listen(TCP, "192.0.2.1:7471", 0);
    client.call(TCP, "192.0.2.1:7471");
    run(&mut [&mut client, &mut inner, &mut outer], 0);
    outer.expect(event::CONNECT_REQUEST, 0);
    assert_eq!(inner.event(), None);
}

#[test]
fn every_loopback_address_is_local() {
    for listening in ["127.0.1.1:7471", "0.0.0.0:7471"] {
        let [mut client, mut server] = processes();
        server.listen(TCP, listening, 0);
        client.call(TCP, "127.0.1.1:7471");
        run(&mut [&mut client, &mut server], 0);
        server.expect(event::CONNECT_REQUEST, 0);
    }
}

#[test]
fn the_ipv6_wildcard_takes_ipv4_unless_told_not_to() {
    let [mut client, mut server] = processes();
    server.listen(TCP, "[::]:7471", 0);
    client.call(TCP, "127.0.0.1:7471");
    run(&mut [&mut client, &mut server], 0);
    server.expect(event::CONNECT_REQUEST, 0);

    let id = server.create(TCP);
    server.set_option(id, option::AFONLY, 1i32.as_bytes()).unwrap();
    server.bind(id, "[::]:7472").unwrap();
    client.listen(TCP, "0.0.0.0:7472", 0);
}

#[test]
fn a_reusable_port_is_shared_until_one_holder_listens() {
    let mut processes = processes::<2>();
    let ids = processes.each_mut().map(|process| {
        let id = process.create(TCP);
        process.set_option(id, option::REUSEADDR, 1i32.as_bytes()).unwrap();
        process.bind(id, SERVICE).unwrap();
        id
    });
    let listen = IdAndValue { id: ids[0], value: 0 };
    assert_eq!(processes[0].ask::<()>(command::LISTEN, listen), Err(libc::EADDRINUSE));
    processes[1].destroy(ids[1]);
    assert_eq!(processes[0].ask::<()>(command::LISTEN, listen), Ok(()));
}

#[test]
fn only_a_local_address_and_an_unprivileged_port_can_be_bound() {
    let [mut process] = processes();
    let id = process.create(TCP);
    assert_eq!(process.bind(id, "192.0.2.9:7471"), Err(libc::EADDRNOTAVAIL));
    assert_eq!(process.bind(id, "127.0.0.1:80"), Err(libc::EACCES));
    assert_eq!(process.bind(id, "[fe80::1]:7471"), Err(libc::EINVAL));
    assert_eq!(process.bind(id, "127.0.0.1:0"), Ok(()));
    assert_eq!(process.bind(id, "127.0.0.1:0"), Err(libc::EINVAL));

    let bound: QueryRouteReply = process.query(command::QUERY_ROUTE, id, 0).unwrap();
    assert!(bound.source.port >= 32768 && bound.port_num == 1);
}

#[test]
fn an_address_off_this_machine_does_not_resolve() {
    let [mut process] = processes();
    process.resolve(TCP, "192.0.2.9:7471");
    process.expect(event::ADDR_ERROR, -libc::ENETUNREACH);
    assert_eq!(process.management.transmit(), None);
}

#[test]
fn a_migrated_id_takes_its_unread_events_along() {
    let [mut process] = processes();
    let id = process.resolve(TCP, SERVICE);
    let old = process.channel;
    process.channel = process.management.open(Box::new(|_| {}));
    assert_eq!(process.query::<u32>(command::DESTROY_ID, id, 0), Err(libc::EINVAL));
    assert_eq!(process.query::<u32>(command::MIGRATE_ID, id, 0), Ok(0));

    let moved: Event = process.ask(command::GET_EVENT, GetEvent { response: 0 }).unwrap();
    assert_eq!((moved.kind, moved.id), (event::ADDR_RESOLVED, id));
    process.channel = old;
    assert_eq!(process.event(), None);
}

#[test]
fn bad_commands_get_linuxs_errnos() {
    let [mut process] = processes();
    let id = process.create(TCP);
    let outcomes = [
        (process.ask::<()>(99, Id { id }), libc::EINVAL),
        (process.ask(command::GET_OPTION, Id { id }), libc::ENOSYS),
        (process.ask(command::CREATE_ID, CreateId::default()), libc::ENOSPC),
        (process.ask::<Id>(command::CREATE_ID, CreateId::default()).map(drop), libc::EINVAL),
        (process.ask(command::DISCONNECT, Id { id: id + 1 }), libc::ENOENT),
        (process.ask(command::DISCONNECT, Id { id }), libc::EINVAL),
        (process.ask(command::RESOLVE_ROUTE, IdAndValue { id, value: 1 }), libc::EINVAL),
        (process.connect(id, param(CLIENT_QP, b"")), libc::EINVAL),
        (process.accept(id, param(SERVER_QP, b"")), libc::EINVAL),
        (process.query::<QpAttr>(command::INIT_QP_ATTR, id, 1).map(drop), libc::EINVAL),
        (process.set_option(id, option::TOS, &[0; 4]), libc::EINVAL),
        (process.set_option(id, (0, 99), &[0]), libc::ENOSYS),
    ];
    for (row, (outcome, errno)) in outcomes.into_iter().enumerate() {
        assert_eq!(outcome, Err(errno), "row {row}");
    }
}

#[test]
fn unplugging_the_adapter_tells_the_ids_that_are_tied_to_it() {
    let [mut process] = processes();
    process.listen(TCP, "0.0.0.0:7472", 0);
    let tied = process.listen(TCP, SERVICE, 0);
    process.management.remove_device([1; 8]);
    process.management.remove_device([1; 8]);
    assert_eq!(process.expect(event::DEVICE_REMOVAL, 0).id, tied);
    assert_eq!(process.event(), None);
}
