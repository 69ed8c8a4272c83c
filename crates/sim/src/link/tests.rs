use std::os::unix::fs::{PermissionsExt, symlink};
use std::time::{Duration, Instant};

use super::*;

const CLAIM: PortClaim = PortClaim {
    space: 0x106,
    port: 7471,
    address: std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST),
    usage: PortUse::LISTENING,
};

fn pair(fabric: &Fabric) -> (Link, Link, Destination) {
    let [a, b] = [(); 2].map(|()| Link::attach(fabric, None).unwrap());
    let to_b = Destination::Qp(b.station.allocate_qp_number().unwrap());
    (a, b, to_b)
}

fn fill(link: &mut Link, to: Destination) -> usize {
    let mut send = || link.transmitter.send(to, MAX_FRAME, |frame| frame.fill(1));
    (0..1000).take_while(|_| send().is_ok()).count()
}

#[test]
fn frames_of_every_length_arrive_whole_and_in_order_under_back_pressure() {
    let (mut a, mut b, to_b) = pair(&Fabric::private().unwrap());
    let sender = a.station.id();
    let lengths = || (0..5).flat_map(|_| 0..=MAX_FRAME);
    let thread = std::thread::spawn(move || {
        for length in lengths() {
            while a.transmitter.send(to_b, length, |frame| frame.fill(length as u8)).is_err() {
                a.station.wait(None);
                assert!(a.receiver.receive().is_none());
            }
        }
    });
    for length in lengths() {
        loop {
            if let Some(frame) = b.receiver.receive() {
                assert_eq!((frame.sender(), &*frame), (sender, &*vec![length as u8; length]));
                break;
            }
            b.station.wait(None);
        }
    }
    thread.join().unwrap();
    assert!(b.receiver.receive().is_none() && !b.station.has_work());
}

#[test]
fn a_new_station_gets_none_of_the_frames_left_for_its_slot() {
    let fabric = Fabric::private().unwrap();
    let (mut a, b, to_b) = pair(&fabric);
    assert!(fill(&mut a, to_b) < 1000);
    drop(b);
    assert_eq!(fill(&mut a, to_b), 1000, "frames for the departed vanish");
    let mut c = Link::attach(&fabric, None).unwrap();
    let to_c = Destination::Station(c.station.id());
    assert_eq!(fill(&mut a, to_c), 0);
    assert!(c.receiver.receive().is_none() && a.station.has_work());
    a.transmitter.send(to_c, 1, |frame| frame[0] = 7).unwrap();
    assert_eq!(*c.receiver.receive().unwrap(), [7]);
}

#[test]
fn a_port_name_has_one_owner_and_lapses_with_it() {
    let directory = tempfile::tempdir().unwrap();
    let join = || Link::attach(&Fabric::shared(&directory.path().join("d")).unwrap(), None);
    let (a, b) = (join().unwrap().station, join().unwrap().station);
    let listener = || b.listener(CLAIM.space, CLAIM.port, CLAIM.address, CLAIM.address).unwrap();
    a.claim_addresses(&[CLAIM.address]).unwrap();
    a.claim_port(&CLAIM, None).unwrap();
    assert_eq!(b.claim_port(&CLAIM, None).unwrap_err().raw_os_error(), Some(libc::EADDRINUSE));
    let first = a.id();
    assert_eq!(listener(), Some(first));
    drop(a);
    assert!(!b.is_alive(first) && listener().is_none());
    b.release_port(b.claim_port(&CLAIM, None).unwrap());
    assert_eq!(listener(), None);
}

#[test]
fn qp_numbers_rotate_and_skip_those_in_use() {
    let (a, b, to_b) = pair(&Fabric::private().unwrap());
    assert_eq!(to_b, Destination::Qp(2));
    a.station.release_qp_number(a.station.allocate_qp_number().unwrap());
    assert_eq!(a.station.allocate_qp_number(), Some(4));
    a.station.set_next_qp_number((1 << 20) - 1);
    let next = [(); 3].map(|()| b.station.allocate_qp_number().unwrap());
    assert_eq!(next, [(1 << 20) - 1, 3, 5]);
}

#[test]
fn loss_follows_the_seed() {
    let survivors = |seed| {
        let (mut a, mut b, to_b) = pair(&Fabric::private().unwrap());
        a.transmitter.set_loss(0.25, seed);
        (0..=u8::MAX).for_each(|n| a.transmitter.send(to_b, 1, |frame| frame[0] = n).unwrap());
        std::iter::from_fn(|| b.receiver.receive().map(|frame| frame[0])).collect::<Vec<_>>()
    };
    assert_eq!(survivors(1), survivors(1));
    assert_ne!(survivors(1), survivors(2));
    assert!((160..224).contains(&survivors(1).len()));
}

#[test]
fn a_wake_before_the_sleep_is_not_lost() {
    let link = Link::attach(&Fabric::private().unwrap(), None).unwrap();
    let deadline = Instant::now() + Duration::from_secs(60);
    link.station.wake();
    link.station.nap(deadline);
    assert!(Instant::now() < deadline);
}

#[test]
fn a_directory_open_to_others_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    std::fs::set_permissions(&directory, PermissionsExt::from_mode(0o750)).unwrap();
    let error = Fabric::shared(directory.path()).unwrap_err();
    assert!(error.to_string().contains("open to other users"), "{error}");
}

#[test]
fn a_lock_that_stays_held_is_an_error_that_names_the_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let lock = || fabric::lock(file.path(), Duration::from_millis(5));
    let _held = lock().unwrap();
    let error = lock().unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::TimedOut);
    assert!(error.to_string().contains(file.path().to_str().unwrap()));
}

#[test]
fn a_directory_that_others_could_replace_is_refused_even_behind_a_link() {
    let directory = tempfile::tempdir().unwrap();
    let [open, inner, link] =
        ["open", "open/inner", "link"].map(|name| directory.path().join(name));
    std::fs::create_dir_all(&inner).unwrap();
    symlink("open/inner", &link).unwrap();
    for place in [inner.join("d"), link.join("d")] {
        let join = |mode| {
            std::fs::set_permissions(&open, PermissionsExt::from_mode(mode)).unwrap();
            Fabric::shared(&place)
        };
        let error = join(0o777).unwrap_err();
        assert!(error.to_string().contains("open is writable by all"), "{error}");
        join(0o1777).unwrap();
    }
}
