//! Poster and poller on one shadow queue, and several users of one spin lock.

use std::sync::Arc;

use loom::thread::spawn;

use crate::queue::lock::SpinLock;
use crate::queue::shadow::{Held, Producer, Record, shadow};

/// Stages a request, if there is room for it.
pub fn stage<T: Held>(producer: &mut Producer<T>, id: u64, held: T) -> bool {
    if !producer.has_credit() {
        producer.take_credit(u32::MAX);
    }
    let has_room = producer.has_credit();
    if has_room {
        // SAFETY: there is credit.
        unsafe { producer.push(Record { id, ..Record::default() }, held) };
    }
    has_room
}

/// Races `poster`, which returns how many requests it has published, with that many polls. Neither
/// waits for the other, so loom can try every schedule.
fn race(depth: u32, polls: u32, poster: fn(&mut Producer<Option<u64>>) -> usize) {
    loom::model(move || {
        let (_, mut producer, mut consumer) = shadow(depth);
        let poster = spawn(move || poster(&mut producer));
        let mut retired: Vec<_> = (0..polls).filter_map(|_| consumer.pop()).collect();
        let published = poster.join().unwrap();
        retired.extend(std::iter::from_fn(|| consumer.pop()));
        assert_eq!(retired.len(), published);
        assert!((0..).zip(retired).all(|(id, (record, held))| (record.id, held) == (id, Some(id))));
    });
}

fn post(producer: &mut Producer<Option<u64>>, id: u64) -> bool {
    let taken = stage(producer, id, Some(id));
    producer.publish();
    taken
}

#[test]
fn entries_go_to_the_poller_and_back_without_a_race() {
    for depth in [1, 2] {
        race(depth, 3, |producer| (0..3).take_while(|&id| post(producer, id)).count());
    }
}

#[test]
fn the_poller_never_sees_a_request_that_was_taken_back() {
    race(2, 2, |producer| {
        let change_mind = |&id: &u64| {
            let staged = stage(producer, 9, Some(9));
            assert_eq!((producer.pop(), producer.pop()), (staged.then_some(Some(9)), None));
            post(producer, id)
        };
        (0..3).take_while(change_mind).count()
    });
}

#[test]
fn retiring_several_requests_at_once_frees_them_all() {
    loom::model(|| {
        let (_, mut producer, mut consumer) = shadow(2);
        let poller = spawn(move || {
            // SAFETY: two are outstanding.
            consumer.has(2).then(|| unsafe { (consumer.peek(0).0.id, consumer.retire(1).0.id) })
        });
        assert!((0..2).all(|id| stage(&mut producer, id, ())));
        producer.publish();
        let reused = (2..4).take_while(|&id| stage(&mut producer, id, ())).count();
        let retired = poller.join().unwrap();
        assert!(matches!((retired, reused), (None, 0) | (Some((0, 1)), 0 | 2)));
    });
}

#[test]
fn the_lock_of_an_srq_orders_its_users() {
    loom::model(|| {
        let lock = Arc::new(SpinLock::new(0));
        let count_twice = {
            let lock = lock.clone();
            move || (0..2).for_each(|_| *lock.lock() += 1)
        };
        let other = spawn(count_twice);
        *lock.lock() += 1;
        other.join().unwrap();
        assert_eq!(*lock.lock(), 3);
    });
}
