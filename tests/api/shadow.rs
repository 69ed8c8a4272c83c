//! The shadow queue by itself, against a plain deque.

use std::collections::VecDeque;
use std::sync::Arc;

use bnxt_re::queue::shadow::shadow;
use fastrand::Rng;

fn follow_the_model(mut random: Rng) {
    let depth = random.u32(0..40);
    let (memory, mut producer, mut consumer) = shadow::<u64, Option<Arc<()>>>(depth);
    let (mut published, mut staged, token) = (VecDeque::new(), Vec::new(), Arc::new(()));
    for id in 0..2000 {
        match random.u8(..8) {
            0..4 => {
                producer.take_credit(random.u32(1..50));
                assert_eq!(producer.has_credit(), published.len() + staged.len() < depth as usize);
                if producer.has_credit() {
                    // SAFETY: there is credit.
                    unsafe {
                        let vacant = producer.vacant();
                        vacant.record().write(id);
                        producer.push(vacant, Some(token.clone()));
                    }
                    staged.push(id);
                }
            }
            4 => {
                producer.publish();
                published.extend(staged.drain(..));
            }
            5 => assert_eq!(producer.pop().flatten().is_some(), staged.pop().is_some()),
            _ => assert_eq!(consumer.pop().map(|(wr_id, _)| wr_id), published.pop_front()),
        }
        let held = published.len() + staged.len();
        assert_eq!(
            (producer.room() as usize, Arc::strong_count(&token)),
            (depth as usize - held, held + 1)
        );
        let age = random.u32(..=depth + 1);
        assert_eq!(consumer.has(consumer.position() + age), (age as usize) < published.len());
    }
    drop((memory, producer, consumer));
    assert_eq!(Arc::strong_count(&token), 1);
}

#[test]
fn the_shadow_queue_agrees_with_a_deque_for_many_seeds() {
    for seed in 0..200 {
        println!("seed {seed}");
        follow_the_model(Rng::with_seed(seed));
    }
}
