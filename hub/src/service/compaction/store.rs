//! The blocks and the detail that one pass works on. They are loaded together, and only what has changed is saved.

use std::collections::{BTreeMap, BTreeSet};

use shipshape_core::usage::{Block, Detail, Details, Merged};

use crate::{
    db::{
        self, PgConnection,
        compaction::{BlockKey, DetailsKey, DetailsRow},
        series::BlockRow,
    },
    service::series,
};

#[derive(Clone, Copy)]
pub(super) struct SlotKey {
    pub series_id: i64,
    /// Unix seconds.
    pub start: i64,
}

impl SlotKey {
    fn block(self) -> BlockKey {
        BlockKey { series_id: self.series_id, day: Block::day_of(self.start) }
    }

    fn details(self) -> DetailsKey {
        DetailsKey { series_id: self.series_id, hour: self.start.div_euclid(3600) }
    }
}

/// A pass may touch many thousands of blocks, so they stay encoded until their series' turn.
pub(super) struct Store {
    blocks: BTreeMap<BlockKey, Vec<u8>>,
    details: BTreeMap<DetailsKey, Vec<u8>>,
    changed_blocks: Vec<BlockRow>,
    changed_details: Vec<DetailsRow>,
}

impl Store {
    /// The slots of one series must be next to each other, and in order.
    pub async fn load(tx: &mut PgConnection, slots: &[SlotKey]) -> sqlx::Result<Self> {
        let mut store =
            Self { blocks: BTreeMap::new(), details: BTreeMap::new(), changed_blocks: vec![], changed_details: vec![] };
        if slots.is_empty() {
            return Ok(store);
        }
        let mut block_keys: Vec<BlockKey> = slots.iter().map(|slot| slot.block()).collect();
        block_keys.dedup();
        for row in db::compaction::find_blocks(&mut *tx, &block_keys).await? {
            store.blocks.insert(BlockKey { series_id: row.series_id, day: row.day }, row.body);
        }
        let mut details_keys: Vec<DetailsKey> = slots.iter().map(|slot| slot.details()).collect();
        details_keys.dedup();
        for row in db::compaction::find_details(&mut *tx, &details_keys).await? {
            store.details.insert(DetailsKey { series_id: row.series_id, hour: row.hour }, row.body);
        }
        Ok(store)
    }

    /// Decodes what holds these slots. Detail that cannot be read counts as expired.
    pub fn check_out(&mut self, slots: &[SlotKey]) -> sqlx::Result<Checkout> {
        let mut checkout = Checkout::default();
        for slot in slots {
            if let Some(body) = self.blocks.remove(&slot.block()) {
                checkout.blocks.insert(slot.block(), series::decode_block(&body)?);
            }
            if let Some(body) = self.details.remove(&slot.details()) {
                checkout.details.insert(slot.details(), Details::decode(&body).unwrap_or_default());
            }
        }
        Ok(checkout)
    }

    pub fn check_in(&mut self, checkout: &Checkout) {
        for key in &checkout.changed_blocks {
            let body = checkout.blocks[key].encode();
            self.changed_blocks.push(BlockRow { series_id: key.series_id, day: key.day, body });
        }
        for key in &checkout.changed_details {
            let body = checkout.details[key].encode();
            self.changed_details.push(DetailsRow { series_id: key.series_id, hour: key.hour, body });
        }
    }

    pub async fn save(mut self, tx: &mut PgConnection) -> sqlx::Result<()> {
        if !self.changed_blocks.is_empty() {
            self.changed_blocks.sort_unstable_by_key(|block| (block.series_id, block.day));
            db::compaction::save_blocks(&mut *tx, &self.changed_blocks).await?;
        }
        if !self.changed_details.is_empty() {
            db::compaction::save_details(&mut *tx, &self.changed_details).await?;
        }
        Ok(())
    }
}

/// One series' part of a [`Store`].
#[derive(Default)]
pub(super) struct Checkout {
    blocks: BTreeMap<BlockKey, Block>,
    details: BTreeMap<DetailsKey, Details>,
    changed_blocks: BTreeSet<BlockKey>,
    changed_details: BTreeSet<DetailsKey>,
}

impl Checkout {
    /// What is still known of each pod in a closed slot.
    pub fn detail(&self, slot: SlotKey) -> Detail {
        let kept = self.details.get(&slot.details()).and_then(|details| details.slots.get(&slot.start)).cloned();
        kept.or_else(|| Some(self.blocks.get(&slot.block())?.detail(slot.start))).unwrap_or_default()
    }

    pub fn merge_into_block(&mut self, slot: SlotKey, detail: &Detail) -> Option<Merged> {
        let merged = self.blocks.entry(slot.block()).or_default().merge(detail)?;
        if merged.has_changed {
            self.changed_blocks.insert(slot.block());
        }
        Some(merged)
    }

    /// Keeps a closed slot's detail if more samples may come for it, unless its block already does.
    pub fn keep(&mut self, slot: SlotKey, detail: Detail, expects_more: bool) {
        let replaces_kept = self.details.get(&slot.details()).is_some_and(|kept| kept.slots.contains_key(&slot.start));
        if replaces_kept || (expects_more && !detail.fits_in_block()) {
            self.details.entry(slot.details()).or_default().slots.insert(slot.start, detail);
            self.changed_details.insert(slot.details());
        }
    }
}
