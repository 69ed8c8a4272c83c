//! Which bytes of an arena are in no buffer.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Free ranges, of which no two touch. Each operation is logarithmic in their number.
#[derive(Default)]
pub(super) struct FreeList {
    end_by_start: BTreeMap<usize, usize>,
    /// Length and start.
    by_length: BTreeSet<(usize, usize)>,
    bytes: usize,
}

impl FreeList {
    /// How many bytes are free in all.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The length of the longest free range.
    pub fn longest(&self) -> usize {
        self.by_length.last().map_or(0, |&(length, _)| length)
    }

    /// The start of the shortest free range that has `length` bytes.
    pub fn best_fit(&self, length: usize) -> Option<usize> {
        self.by_length.range((length, 0)..).next().map(|&(_, start)| start)
    }

    /// Takes a range that is not empty. False, and nothing changes, unless all of it is free.
    pub fn take(&mut self, range: Range<usize>) -> bool {
        let around = self.last_from(range.start).filter(|free| range.end <= free.end);
        let Some(around) = around else { return false };
        self.remove(around.clone());
        self.insert(around.start..range.start);
        self.insert(range.end..around.end);
        true
    }

    /// Frees a range of which no byte is free.
    pub fn release(&mut self, mut range: Range<usize>) {
        if let Some(before) = self.last_from(range.start).filter(|free| free.end == range.start) {
            range.start = before.start;
            self.remove(before);
        }
        if let Some(&end) = self.end_by_start.get(&range.end) {
            self.remove(range.end..end);
            range.end = end;
        }
        self.insert(range);
    }

    /// The last free range that starts at or before `offset`.
    fn last_from(&self, offset: usize) -> Option<Range<usize>> {
        self.end_by_start.range(..=offset).next_back().map(|(&start, &end)| start..end)
    }

    fn insert(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.end_by_start.insert(range.start, range.end);
            self.by_length.insert((range.len(), range.start));
            self.bytes += range.len();
        }
    }

    fn remove(&mut self, range: Range<usize>) {
        self.end_by_start.remove(&range.start);
        self.by_length.remove(&(range.len(), range.start));
        self.bytes -= range.len();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_flag_for_each_byte() {
        const SIZE: usize = 200;
        let (mut list, mut is_free) = (FreeList::default(), [true; SIZE]);
        let (mut random, mut taken) = (fastrand::Rng::with_seed(1), Vec::new());
        list.release(0..SIZE);
        for _ in 0..5000 {
            let length = random.usize(1..20);
            let fit = list.best_fit(length);
            let runs = is_free.split(|free| !free).map(<[bool]>::len);
            assert_eq!((runs.clone().max(), runs.sum()), (Some(list.longest()), list.bytes()));
            assert_eq!(fit.is_some(), length <= list.longest());

            let start = fit.filter(|_| random.bool()).unwrap_or(random.usize(..SIZE));
            let range = start..start + length;
            let expected = is_free.get(range.clone()).is_some_and(|it| !it.contains(&false));
            assert_eq!(list.take(range.clone()), expected);
            if expected {
                is_free[range.clone()].fill(false);
                taken.push(range);
            } else if !taken.is_empty() {
                let range = taken.swap_remove(random.usize(..taken.len()));
                is_free[range.clone()].fill(true);
                list.release(range);
            }
        }
    }
}
