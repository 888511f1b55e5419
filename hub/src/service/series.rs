//! Loads and saves a container's usage series, with its recommender.
//!
//! Whoever changes a series must hold its cluster's lock: see [`db::series::lock_cluster`].

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::Duration,
};

use shipshape_core::{
    rightsizing::History,
    usage::{Block, Details, Kill, Recommender, Slot, Startups},
};

use crate::db::{
    self, PgConnection,
    inventory::WorkloadKey,
    series::{Checkpoint, KillRow, SeriesKey, SeriesRow},
};

/// A sample from further in the future would make every true sample after it look late.
const MOST_SECONDS_AHEAD: i64 = 600;

/// How long each pod's share of a slot is kept after it was last written. An agent holds about this much in an outage.
pub(super) const DETAIL_KEPT_FOR: Duration = Duration::from_secs(2 * 86_400);

/// The Unix seconds from which samples and OOM kills are accepted.
pub(super) fn accepted_times(now: i64, retention: Duration) -> Range<i64> {
    now - retention.as_secs() as i64..now + MOST_SECONDS_AHEAD
}

/// The key of a series that an agent names, made safe to store.
pub(super) fn storable_key(namespace: &str, workload: &str, container: &str) -> SeriesKey {
    SeriesKey { namespace: db::name(namespace), workload: db::name(workload), container: db::name(container) }
}

/// The row of each key of `news`.
pub(super) async fn find_or_create<News>(
    connection: &mut PgConnection,
    cluster_id: i32,
    news: &BTreeMap<SeriesKey, News>,
) -> sqlx::Result<Vec<SeriesRow>> {
    let mut keys: Vec<&SeriesKey> = news.keys().collect();
    let mut rows = db::series::find(&mut *connection, cluster_id, &keys).await?;
    if rows.len() < keys.len() {
        let found: BTreeSet<SeriesKey> = rows.iter().map(SeriesRow::key).collect();
        keys.retain(|key| !found.contains(*key));
        rows.extend(db::series::create(connection, cluster_id, &keys).await?);
    }
    Ok(rows)
}

pub(super) struct Series {
    /// Its `state`, `startups` and `open_slots` have been taken, and have become the other fields.
    pub row: SeriesRow,
    pub recommender: Recommender,
    pub startups: Startups,
    pub open_slots: Details,
    /// A checkpoint that this version cannot read. Until it is rebuilt, it is saved as it is, in place of `recommender`.
    unreadable_checkpoint: Option<Vec<u8>>,
}

impl Series {
    /// Starts that this version cannot read count as never measured, which lowers nothing.
    fn open(mut row: SeriesRow) -> Self {
        let state = row.state.take();
        let recommender = state.as_deref().and_then(|state| Recommender::decode(state).ok());
        let unreadable_checkpoint = state.filter(|_| recommender.is_none());
        let startups = row.startups.take().and_then(|stored| Startups::decode(&stored).ok()).unwrap_or_default();
        let open_slots = decode_open_slots(row.open_slots.take());
        Self { row, recommender: recommender.unwrap_or_default(), startups, open_slots, unreadable_checkpoint }
    }

    /// A checkpoint that this version cannot read is rebuilt from the stored history.
    pub async fn open_all(connection: &mut PgConnection, rows: Vec<SeriesRow>) -> sqlx::Result<Vec<Self>> {
        Self::open_rebuilding_at_most(connection, rows, usize::MAX).await
    }

    /// Like [`Self::open_all`], but the series that are over this number [await their rebuild](Self::awaits_rebuild).
    pub async fn open_rebuilding_at_most(
        connection: &mut PgConnection,
        rows: Vec<SeriesRow>,
        most_rebuilds: usize,
    ) -> sqlx::Result<Vec<Self>> {
        let mut opened: Vec<Self> = rows.into_iter().map(Self::open).collect();
        let mut rebuilds = 0;
        for series in &mut opened {
            if series.awaits_rebuild() && rebuilds < most_rebuilds {
                series.rebuild(connection).await?;
                rebuilds += 1;
            }
        }
        Ok(opened)
    }

    /// Whether the recommender lacks the stored history, and so must give no advice.
    pub fn awaits_rebuild(&self) -> bool {
        self.unreadable_checkpoint.is_some()
    }

    pub async fn rebuild(&mut self, connection: &mut PgConnection) -> sqlx::Result<()> {
        self.recommender = rebuild_recommender(connection, self.row.id).await?;
        self.unreadable_checkpoint = None;
        Ok(())
    }

    /// Loads the series for each key of `news`, and creates any that does not exist.
    pub async fn load_or_create<News>(
        connection: &mut PgConnection,
        cluster_id: i32,
        news: &BTreeMap<SeriesKey, News>,
    ) -> sqlx::Result<Vec<Self>> {
        let rows = find_or_create(connection, cluster_id, news).await?;
        Self::open_all(connection, rows).await
    }

    pub async fn save_all(connection: &mut PgConnection, series: &[Self]) -> sqlx::Result<()> {
        let checkpoints: Vec<Checkpoint> = series.iter().map(Self::checkpoint).collect();
        db::series::save(connection, &checkpoints).await
    }

    fn checkpoint(&self) -> Checkpoint {
        Checkpoint {
            series_id: self.row.id,
            state: self.unreadable_checkpoint.clone().unwrap_or_else(|| self.recommender.encode()),
            last_sample: self.row.last_sample,
            last_kill: self.row.last_kill,
            last_cpu: self.row.last_cpu,
            last_memory: self.row.last_memory,
            startups: (self.startups != Startups::default()).then(|| self.startups.encode()),
            has_only_zero_cpu: self.recommender.has_only_zero_cpu(),
            open_slots: self.open_slots.encode(),
        }
    }

    pub fn key(&self) -> SeriesKey {
        self.row.key()
    }

    pub fn workload(&self) -> WorkloadKey {
        WorkloadKey { namespace: self.row.namespace.clone(), name: self.row.workload.clone() }
    }

    /// Everything about the series on which advice depends.
    pub fn history(&self) -> History {
        let now = jiff::Timestamp::now().as_second();
        let seconds_since_sample = self.row.last_sample.map_or(0, |sampled| now - sampled);
        History { startup_millicores: self.startups.need(now), ..History::of(&self.recommender, seconds_since_sample) }
    }
}

/// An unreadable block is an error, so that it is never overwritten. Compaction then fails, and the uploads wait.
pub(super) fn decode_block(body: &[u8]) -> sqlx::Result<Block> {
    Block::decode(body).map_err(|error| sqlx::Error::Decode(format!("a usage block cannot be read: {error}").into()))
}

/// If they cannot be read, the blocks' summaries of these slots stand.
fn decode_open_slots(stored: Option<Vec<u8>>) -> Details {
    stored.and_then(|stored| Details::decode(&stored).ok()).unwrap_or_default()
}

/// All that is stored of one series.
pub(super) struct StoredHistory {
    /// By day, and with the open slots as they are now.
    pub blocks: BTreeMap<i64, Block>,
    /// The oldest is first.
    pub kills: Vec<Kill>,
}

impl StoredHistory {
    pub async fn load(connection: &mut PgConnection, series_id: i64) -> sqlx::Result<Self> {
        // A slot that closes between these two reads is then in the blocks.
        let open_slots = decode_open_slots(db::series::open_slots(&mut *connection, series_id).await?);
        let mut blocks = BTreeMap::new();
        for row in db::series::blocks(&mut *connection, series_id).await? {
            blocks.insert(row.day, decode_block(&row.body)?);
        }
        for (start, detail) in &open_slots.slots {
            blocks.entry(Block::day_of(*start)).or_default().merge(detail);
        }
        let kills = db::series::kills(connection, series_id).await?;
        Ok(Self { blocks, kills: kills.iter().map(kill_of).collect() })
    }

    /// The oldest is first.
    pub fn slots(&self) -> impl Iterator<Item = Slot> + '_ {
        self.blocks.iter().flat_map(|(day, block)| block.slots(*day))
    }
}

pub(super) fn kill_of(row: &KillRow) -> Kill {
    Kill {
        at: row.at,
        request_bytes: row.request_bytes.map(|bytes| bytes as u64),
        limit_bytes: row.limit_bytes.map(|bytes| bytes as u64),
    }
}

/// Feeds a series' stored slots and OOM kills to a new recommender, in order of time.
async fn rebuild_recommender(connection: &mut PgConnection, series_id: i64) -> sqlx::Result<Recommender> {
    let history = StoredHistory::load(connection, series_id).await?;
    let mut recommender = Recommender::default();
    let mut slots = history.slots().peekable();
    for kill in &history.kills {
        while let Some(slot) = slots.next_if(|slot| slot.at <= kill.at) {
            recommender.step(&slot);
        }
        recommender.note_kill(kill);
    }
    for slot in slots {
        recommender.step(&slot);
    }
    Ok(recommender)
}
