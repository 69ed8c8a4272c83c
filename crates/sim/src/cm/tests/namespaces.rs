//! Containers on one fabric, and processes with several devices.

use bnxt_re::abi::rdma_cm::port_space::TCP;
use bnxt_re::abi::rdma_cm::*;

use crate::cm::LocalAddress;
use crate::testing::cm::*;

fn containers() -> [Process; 3] {
    in_namespaces([(1, "192.0.2.1"), (2, "192.0.2.2"), (3, "192.0.2.3")])
}

#[test]
fn each_container_has_its_own_ports_and_is_reached_by_its_own_address() {
    let [mut client, mut second, mut third] = containers();
    for process in [&mut client, &mut second, &mut third] {
        process.listen(TCP, "0.0.0.0:7471", 0);
    }
    client.call(TCP, "192.0.2.3:7471");
    run(&mut [&mut client, &mut second, &mut third], 0);
    let id = third.expect(event::CONNECT_REQUEST, 0).id;
    assert_eq!((client.event(), second.event()), (None, None));
    let route: QueryRouteReply = third.query(command::QUERY_ROUTE, id, 0).unwrap();
    assert_eq!(route.destination.get().unwrap().ip().to_string(), "192.0.2.1");
}

#[test]
fn loopback_reaches_another_container_only_if_the_callers_has_no_listener() {
    let [mut client, mut far, mut near] =
        in_namespaces([(1, "192.0.2.1"), (2, "192.0.2.2"), (1, "192.0.2.1")]);
    let own = near.listen(TCP, "0.0.0.0:7471", 0);
    far.listen(TCP, "0.0.0.0:7471", 0);
    client.call(TCP, SERVICE);
    run(&mut [&mut client, &mut far, &mut near], 0);
    let request = near.expect(event::CONNECT_REQUEST, 0).id;
    assert_eq!(far.event(), None);

    client.call(TCP, "127.0.0.1:7472");
    far.listen(TCP, "0.0.0.0:7472", 0);
    run(&mut [&mut client, &mut far, &mut near], 1);
    far.expect(event::CONNECT_REQUEST, 0);
    assert_eq!((near.destroy(request), near.destroy(own)), (0, 1));
}

#[test]
fn a_containers_address_refuses_where_only_another_listens_and_goes_with_it() {
    let [mut client, mut second, mut third] = containers();
    second.listen(TCP, "0.0.0.0:7471", 0);
    client.call(TCP, "192.0.2.3:7471");
    run(&mut [&mut client, &mut second, &mut third], 1);
    client.expect(event::REJECTED, reject_reason::INVALID_SERVICE_ID.into());

    drop(third);
    client.resolve(TCP, "192.0.2.3:7471");
    client.expect(event::ADDR_ERROR, -libc::ENETUNREACH);
}

#[test]
fn an_address_picks_its_device_and_mtu_and_fails_while_its_port_is_down() {
    let [mut process] = processes();
    let [first, second] = device(&["192.0.2.1", "198.51.100.1"])[..] else { unreachable!() };
    let second = LocalAddress { guid: [2; 8], mtu: 3, ..second };
    process.management.set_addresses(vec![first, second]);
    let id = process.route(TCP, "198.51.100.1:7471");
    let route: QueryRouteReply = process.query(command::QUERY_ROUTE, id, 0).unwrap();
    assert_eq!((route.node_guid, route.paths[0].mtu), ([2; 8].into(), 3));

    process.management.set_addresses(vec![first, LocalAddress { port_is_up: false, ..second }]);
    process.resolve(TCP, "198.51.100.1:7471");
    process.expect(event::ADDR_ERROR, -libc::ENETUNREACH);
}
