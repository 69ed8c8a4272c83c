//! Poster and poller on one shadow queue.

use loom::thread::spawn;

use crate::queue::shadow::{Held, Producer, shadow};
use crate::sync::heavy_fence;

/// Stages a request, if there is room for it.
pub fn stage<T: Held>(producer: &mut Producer<u64, T>, wr_id: u64, held: T) -> bool {
    if producer.window() == 0 {
        producer.set_window(u32::MAX);
    }
    let has_room = producer.has_credit();
    if has_room {
        // SAFETY: there is credit.
        unsafe {
            let vacant = producer.vacant();
            vacant.record().write(wr_id);
            producer.push(vacant, held);
        }
    }
    has_room
}

/// Races `poster`, which returns how many requests it has published, with that many polls. Neither
/// waits for the other, so loom can try every schedule.
fn race(depth: u32, polls: u32, poster: fn(&mut Producer<u64, Option<u64>>) -> usize) {
    loom::model(move || {
        let (_, mut producer, mut consumer) = shadow(depth);
        let poster = spawn(move || poster(&mut producer));
        let mut retired: Vec<_> = (0..polls).filter_map(|_| consumer.pop()).collect();
        let published = poster.join().unwrap();
        retired.extend(std::iter::from_fn(|| consumer.pop()));
        assert_eq!(retired.len(), published);
        assert!((0..).zip(retired).all(|(wr_id, request)| request == (wr_id, Some(wr_id))));
    });
}

fn post(producer: &mut Producer<u64, Option<u64>>, id: u64) -> bool {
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
        let poller = spawn(move || consumer.retire(1, |_| false));
        assert!((0..2).all(|id| stage(&mut producer, id, ())));
        producer.publish();
        let reused = (2..4).take_while(|&id| stage(&mut producer, id, ())).count();
        let retired = poller.join().unwrap();
        assert!(matches!((retired, reused), (None, 0) | (Some(((1, ()), true)), 0 | 2)));
    });
}

#[test]
fn a_post_that_races_a_move_to_err_is_flushed_or_diverted() {
    loom::model(|| {
        let (shadow, mut producer, mut consumer) = shadow(1);
        let poster = spawn(move || stage(&mut producer, 0, ()) && producer.publish() != 0);
        shadow.divert(true);
        heavy_fence();
        let is_flushed = consumer.pop().is_some();
        assert!(poster.join().unwrap() || is_flushed);
    });
}
