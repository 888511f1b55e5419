//! Merges new samples into a series' slots, and folds those that change into its recommender.
//!
//! A series' newest slots are open: their detail is in its own row, which a pass rewrites anyway. So most passes touch no
//! block. Blocks are brought up to date once an hour, when the open slots have grown large, and when a late sample comes.
//! The two newest slots then stay open.

use std::{collections::BTreeSet, mem};

use shipshape_core::usage::{Details, SLOT_SECONDS, Slot};

use super::{
    store::{Checkout, SlotKey},
    uploads::Uploaded,
};
use crate::service::series::Series;

const SLOTS_AN_HOUR: i64 = 3600 / SLOT_SECONDS;
/// An hour of six pods. That takes about 400 bytes, and so leaves the row in a quarter of a page.
const MOST_OPEN_STRETCHES: usize = 72;

/// Whether the new samples can join the series' open slots, without a look at its blocks.
fn can_stay_open(series: &Series, arrived: &Details) -> bool {
    let open = &series.open_slots;
    let Some(last_sample) = series.row.last_sample else { return false };
    let Some(first_new_slot) = arrived.slots.keys().find(|start| !open.slots.contains_key(start)) else { return true };
    // Each series' hour begins at a slot of its own, so that a fleet's blocks are not all written at once.
    let hour_of = |at: i64| (at.div_euclid(SLOT_SECONDS) + series.row.id).div_euclid(SLOTS_AN_HOUR);
    *first_new_slot > last_sample
        && arrived.newest().map(hour_of) == Some(hour_of(last_sample))
        && open.stretch_count() + arrived.stretch_count() <= MOST_OPEN_STRETCHES
}

/// The new samples of one series.
pub(super) struct Arrival<'a> {
    series: &'a mut Series,
    details: Details,
    /// The slots before this time will get no more samples.
    ended_before: Option<i64>,
    /// See [`Uploaded::may_lack_pods`].
    may_lack_pods: bool,
    stays_open: bool,
    /// A slot has changed that is too old for the recommender to take.
    needs_refold: bool,
}

impl<'a> Arrival<'a> {
    pub fn new(series: &'a mut Series, uploaded: Uploaded) -> Self {
        let Uploaded { samples, ended_before, may_lack_pods } = uploaded;
        let details = Details::of(samples);
        let stays_open = can_stay_open(series, &details);
        Self { series, details, ended_before, may_lack_pods, stays_open, needs_refold: false }
    }

    pub fn series(&self) -> &Series {
        self.series
    }

    pub fn needs_refold(&self) -> bool {
        self.needs_refold
    }

    /// The slots that are to be written to blocks, in order.
    pub fn slots_to_store(&self) -> Vec<SlotKey> {
        if self.stays_open {
            return vec![];
        }
        let open = &self.series.open_slots.slots;
        let starts: BTreeSet<i64> = self.details.slots.keys().chain(open.keys()).copied().collect();
        starts.into_iter().map(|start| SlotKey { series_id: self.series.row.id, start }).collect()
    }

    /// `checkout` must hold [`Self::slots_to_store`].
    pub fn merge(&mut self, checkout: &mut Checkout) {
        self.series.row.last_sample = self.series.row.last_sample.max(self.details.newest());
        let slots = self.slots_to_store();
        if slots.is_empty() {
            self.merge_into_open_slots();
        }
        for slot in slots {
            self.store(slot, checkout);
        }
        if let Some(end) = self.ended_before {
            self.series.recommender.end_slots_before(end);
        }
        self.note_totals();
    }

    fn merge_into_open_slots(&mut self) {
        for (start, arrived) in mem::take(&mut self.details.slots) {
            let detail = self.series.open_slots.slots.entry(start).or_default();
            if detail.merge(arrived)
                && let Some(summary) = detail.summary()
            {
                self.fold(&summary);
            }
        }
    }

    fn store(&mut self, slot: SlotKey, checkout: &mut Checkout) {
        let open_detail = self.series.open_slots.slots.remove(&slot.start);
        let was_open = open_detail.is_some();
        let mut detail = open_detail.unwrap_or_else(|| checkout.detail(slot));
        let has_news = self.details.slots.remove(&slot.start).is_some_and(|arrived| detail.merge(arrived));
        if !has_news && !was_open {
            return;
        }
        let Some(merged) = checkout.merge_into_block(slot, &detail) else { return };
        // Of a closed slot, the recommender has seen just what the block had.
        if has_news && (was_open || merged.has_changed) {
            self.fold(&merged.slot);
        }
        let is_open = self.series.row.last_sample.is_some_and(|newest| newest < slot.start + 2 * SLOT_SECONDS);
        if is_open {
            self.series.open_slots.slots.insert(slot.start, detail);
        } else {
            // The minutes that a slot lacks may be with the leader before.
            let expects_more = self.may_lack_pods || merged.slot.is_partial();
            checkout.keep(slot, detail, expects_more);
        }
    }

    fn fold(&mut self, slot: &Slot) {
        if self.series.recommender.accepts(slot) {
            self.series.recommender.step(slot);
        } else {
            self.needs_refold = true;
        }
    }

    fn note_totals(&mut self) {
        let Some(slot) = self.series.open_slots.settled_summary() else { return };
        let storable = |total: u64| i64::try_from(total).ok();
        let row = &mut self.series.row;
        row.last_cpu = slot.total_millicores().and_then(storable).or(row.last_cpu);
        row.last_memory = slot.total_memory_bytes().and_then(storable);
    }
}
