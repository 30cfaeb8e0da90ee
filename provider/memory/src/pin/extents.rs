//! Where the pages of each pin are now. This is only the bookkeeping.

#![forbid(unsafe_code)]

use std::ffi::c_int;
use std::num::NonZeroU32;
use std::ops::{ControlFlow, Range};

use super::intervals::Intervals;
use super::kernel::{MappedVec, READ_WRITE};

pub type PinId = NonZeroU32;

/// Pages of one pin that are contiguous and in the same state.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Extent {
    pub pin: PinId,
    /// The address that the first page had when it was pinned.
    pub origin: usize,
    /// The address that it has now.
    pub place: usize,
    pub len: usize,
    /// What `mprotect` has last asked for. Until then, the rights suffice for the region.
    pub protection: c_int,
    /// Whether the mapping is ours, because the program has given the pages up.
    pub is_aside: bool,
    /// Whether a call of the program is changing the place or the protection right now.
    pub is_in_transit: bool,
}

impl Extent {
    pub fn places(&self) -> Range<usize> {
        self.place..self.place + self.len
    }

    /// Whether the pages can be used at the addresses by which the program has named them.
    pub fn is_in_place(&self) -> bool {
        self.place == self.origin && self.allows(READ_WRITE) && !self.is_in_transit
    }

    pub fn allows(&self, rights: c_int) -> bool {
        self.protection & rights == rights
    }

    /// The part that lies at `places`, if there is any.
    fn within(&self, places: Range<usize>) -> Option<Self> {
        let place = places.start.max(self.place);
        let len = places.end.min(self.places().end).checked_sub(place).filter(|&len| len > 0)?;
        Some(Self { origin: self.origin + (place - self.place), place, len, ..*self })
    }
}

#[derive(Default)]
pub struct Extents {
    by_place: Intervals<usize, Extent>,
    by_origin: Intervals<(PinId, usize), Extent>,
    /// How many are not in place.
    displaced: usize,
    last_pin: u32,
    scratch: MappedVec<Extent>,
}

impl Extents {
    pub fn is_empty(&self) -> bool {
        self.by_place.is_empty()
    }

    #[inline]
    pub fn are_all_in_place(&self) -> bool {
        self.displaced == 0
    }

    pub fn pin(&mut self, pages: Range<usize>) -> nix::Result<PinId> {
        self.reserve(1)?;
        let pin = loop {
            self.last_pin = self.last_pin.wrapping_add(1);
            if let Some(pin) = PinId::new(self.last_pin).filter(|&it| self.any_of(it).is_none()) {
                break pin;
            }
        };
        self.insert(Extent {
            pin,
            origin: pages.start,
            place: pages.start,
            len: pages.len(),
            protection: READ_WRITE,
            is_aside: false,
            is_in_transit: false,
        })?;
        Ok(pin)
    }

    /// Forgets a pin, and hands `release` the pages that were kept aside for it alone.
    pub fn unpin(&mut self, pin: PinId, mut release: impl FnMut(Range<usize>)) {
        while let Some(extent) = self.any_of(pin) {
            self.remove(extent);
            let mut rest = extent.places();
            while extent.is_aside && !rest.is_empty() {
                let shared = self.first_run(rest.clone()).unwrap_or(rest.end..rest.end);
                if rest.start < shared.start {
                    release(rest.start..shared.start);
                }
                rest.start = shared.end;
            }
        }
    }

    fn any_of(&self, pin: PinId) -> Option<Extent> {
        self.by_origin.first((pin, 0)..(pin, usize::MAX))
    }

    /// The extent with the byte that `pin` had at `address`.
    pub fn find(&self, pin: PinId, address: usize) -> Option<Extent> {
        self.by_origin.first((pin, address)..(pin, address + 1))
    }

    /// An extent with the byte that is now at `place`.
    pub fn first_at(&self, place: usize) -> Option<Extent> {
        self.by_place.first(place..place + 1)
    }

    /// The first run of pinned pages among `places`.
    pub fn first_run(&self, places: Range<usize>) -> Option<Range<usize>> {
        let mut run = self.by_place.first(places.clone())?.within(places.clone())?.places();
        while run.end < places.end
            && let Some(next) = self.first_at(run.end)
        {
            run.end = next.places().end.min(places.end);
        }
        Some(run)
    }

    pub fn any(&self, places: Range<usize>, test: impl Fn(&Extent) -> bool) -> bool {
        let visitor = |extent: &Extent| match test(extent) {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        };
        self.by_place.visit(places, visitor).is_break()
    }

    /// Cuts the extents at both ends of `places`. After that, no [`Self::change`] of those places
    /// needs memory.
    pub fn cut(&mut self, places: Range<usize>) -> nix::Result<()> {
        self.collect(places.clone())?;
        for index in 0..self.scratch.len() {
            let whole = self.scratch[index];
            if whole.within(places.clone()) == Some(whole) {
                continue;
            }
            self.reserve(2)?;
            self.remove(whole);
            for part in [0..places.start, places.clone(), places.end..usize::MAX] {
                if let Some(part) = whole.within(part) {
                    self.insert(part)?;
                }
            }
        }
        Ok(())
    }

    /// Applies `change` to all that lies at `places`.
    pub fn change(
        &mut self,
        places: Range<usize>,
        change: impl Fn(&mut Extent),
    ) -> nix::Result<()> {
        self.cut(places.clone())?;
        self.collect(places)?;
        while let Some(mut extent) = self.scratch.pop() {
            self.remove(extent);
            change(&mut extent);
            self.insert(extent)?;
        }
        Ok(())
    }

    fn collect(&mut self, places: Range<usize>) -> nix::Result<()> {
        self.scratch.clear();
        let failure = self.by_place.visit(places, |extent| match self.scratch.push(*extent) {
            Ok(()) => ControlFlow::Continue(()),
            Err(errno) => ControlFlow::Break(errno),
        });
        failure.break_value().map_or(Ok(()), Err)
    }

    fn reserve(&mut self, count: usize) -> nix::Result<()> {
        self.by_place.reserve(count)?;
        self.by_origin.reserve(count)
    }

    fn insert(&mut self, extent: Extent) -> nix::Result<()> {
        let Extent { pin, origin, len, .. } = extent;
        self.by_place.insert(extent.places(), extent)?;
        self.by_origin.insert((pin, origin)..(pin, origin + len), extent)?;
        self.displaced += usize::from(!extent.is_in_place());
        Ok(())
    }

    fn remove(&mut self, extent: Extent) {
        self.by_place.remove(extent.place, extent);
        self.by_origin.remove((extent.pin, extent.origin), extent);
        self.displaced -= usize::from(!extent.is_in_place());
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use super::*;

    /// The model keeps each pin's pages one by one. An address is a page here.
    #[test]
    fn each_page_is_followed_and_released_with_its_last_pin() {
        const PROGRAM: usize = 64;
        let mut random = fastrand::Rng::with_seed(2);
        let mut extents = Extents::default();
        let mut pins = Vec::<(PinId, BTreeMap<usize, usize>)>::new();
        let (mut aside, mut far) = (BTreeSet::new(), PROGRAM);
        for _ in 0..5000 {
            let start = random.usize(..PROGRAM);
            let pages = start..random.usize(start + 1..=PROGRAM);
            match random.u8(..3) {
                0 => {
                    let pin = extents.pin(pages.clone()).unwrap();
                    pins.push((pin, pages.map(|page| (page, page)).collect()));
                }
                1 => {
                    extents
                        .change(pages.clone(), |extent| {
                            extent.place += far;
                            extent.is_aside = true;
                        })
                        .unwrap();
                    let places = pins.iter_mut().flat_map(|(_, places)| places.values_mut());
                    for place in places.filter(|place| pages.contains(place)) {
                        *place += far;
                        aside.insert(*place);
                    }
                    far += PROGRAM;
                }
                _ => {
                    for _ in 0..pins.len().div_ceil(4) {
                        let (pin, _) = pins.swap_remove(random.usize(..pins.len()));
                        extents.unpin(pin, |pages| pages.for_each(|it| assert!(aside.remove(&it))));
                    }
                }
            }
            let mut needed = BTreeSet::new();
            for (pin, places) in &pins {
                for (&origin, &place) in places {
                    let extent = extents.find(*pin, origin).unwrap();
                    assert_eq!(extent.place + (origin - extent.origin), place);
                    needed.extend(Some(place).filter(|&place| place >= PROGRAM));
                }
            }
            assert_eq!(aside, needed);
            assert_eq!(extents.are_all_in_place(), needed.is_empty());
        }
    }
}
