//! The journal: each intent is on disk before its call is made, and stays there until the hub has stored it.

mod database;
mod reader;
#[cfg(test)]
mod tests;
mod trim;
mod uplink;

use std::{
    convert::Infallible,
    fs::File,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use database::{Changes, OpenError};
use futures::TryStreamExt;
use prost::Message;
pub use reader::{JournalReader, JournalledDeletion, ReadError};
use shipshape_proto::PodAction;
use shipshape_proto::v1::{Handover, Intent, JournalEntry, Outcome, record::Record};
use sqlx::SqlitePool;
use tokio::sync::{Mutex, mpsc, oneshot, watch};
pub use uplink::{HubAway, Uplink};

use crate::{
    config::Config,
    error::{Cause, Error},
};

/// How many writes may wait for the writer, and share one commit.
const QUEUE: usize = 256;
/// After this many commits in a row there is a backlog. Each commit then lingers, so that more writes share it.
const BUSY_AFTER: u64 = 20;
const LINGER: Duration = Duration::from_millis(8);
/// No call waits for an outcome, so one waits this long for an intent whose commit it can share. The outcomes of
/// objects that fell due together then cost one sync, which comes after the last of their calls.
const OUTCOMES_WAIT: Duration = Duration::from_millis(25);
/// Half of a backlog's writes are outcomes, so these hold up 24 of a policy's 50 deletions. Lingering any longer would
/// leave the API server with nothing to do.
const ENOUGH_WRITES: usize = 48;
/// A batch stops at this size, so that it fits a message whatever its last entry.
const BATCH_BYTES: usize = 1 << 20;
const BATCH_ENTRIES: usize = 500;
/// An entry that could never be sent would hold up all that follow it.
pub const LARGEST_ENTRY: usize = shipshape_transport::LARGEST_MESSAGE - 2 * BATCH_BYTES;

#[derive(Clone, Debug, thiserror::Error)]
pub enum JournalError {
    #[error("the journal is full, so nothing is changed until the hub has taken its records")]
    Full,
    #[error(
        "the journal is full of archives that are under seven days old, so nothing more is archived until the oldest expire; \
         raise --journal-max-bytes and the chart's journal.size, or give the agent a hub"
    )]
    FullOfArchives,
    #[error("its manifest is too large to archive; set behavior.archive to false to delete it all the same")]
    TooLarge,
    #[error("the journal cannot be written, so nothing is changed: {0}")]
    Unwritable(String),
}

/// Where an archive is safe from the loss of the agent's pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Custody {
    /// The journal keeps it until the hub has stored it.
    JournalThenHub,
    /// The journal goes with the pod, so a deletion waits until the hub has stored its archive.
    HubOnly,
    /// There is no hub.
    JournalOnly,
}

impl Custody {
    pub fn of(config: &Config) -> Self {
        match config.hub {
            None => Self::JournalOnly,
            Some(_) if config.ephemeral_journal => Self::HubOnly,
            Some(_) => Self::JournalThenHub,
        }
    }
}

/// Records that wait for the writer. All of them are written, or none.
pub struct PendingWrite {
    pub records: Vec<Record>,
    done: oneshot::Sender<Result<(), JournalError>>,
}

impl PendingWrite {
    pub fn finish(self, result: Result<(), JournalError>) {
        let _ = self.done.send(result);
    }

    fn is_outcome(&self) -> bool {
        matches!(self.records[..], [Record::Outcome(_)])
    }
}

pub struct Journal {
    id: String,
    pool: SqlitePool,
    max_bytes: u64,
    custody: Custody,
    pub uplink: Uplink,
    /// The last entry's sequence number.
    pub sequence: Arc<AtomicU64>,
    /// The size of the entries that are not acknowledged.
    bytes: watch::Sender<u64>,
    writes: mpsc::Sender<PendingWrite>,
    queue: Mutex<mpsc::Receiver<PendingWrite>>,
    _lock: File,
}

impl Journal {
    pub async fn open(state_dir: &Path, max_bytes: u64) -> Result<Self, Error> {
        Self::try_open(state_dir, max_bytes).await.map_err(Cause::from).map_err(Error::journal(state_dir))
    }

    async fn try_open(state_dir: &Path, max_bytes: u64) -> Result<Self, OpenError> {
        let lock = database::lock_directory(state_dir)?;
        let pool = database::connect(state_dir).await?;
        let summary = database::summarise(&pool).await?;
        let (writes, queue) = mpsc::channel(QUEUE);
        Ok(Self {
            id: summary.id,
            pool,
            max_bytes,
            custody: Custody::JournalThenHub,
            uplink: Uplink::default(),
            sequence: Arc::new(AtomicU64::new(summary.last_sequence)),
            bytes: watch::Sender::new(summary.bytes),
            writes,
            queue: Mutex::new(queue),
            _lock: lock,
        })
    }

    pub fn with_custody(self, custody: Custody) -> Self {
        Self { custody, ..self }
    }

    pub fn custody(&self) -> Custody {
        self.custody
    }

    /// Makes sure that no record of one cluster is ever sent as another's.
    pub async fn bind(&self, cluster_uid: &str) -> Result<(), Cause> {
        let bind = "UPDATE journal SET cluster_uid = ?1 WHERE cluster_uid = ?1
                    OR NOT EXISTS (SELECT 1 FROM entries UNION ALL SELECT 1 FROM open_intents)";
        match sqlx::query(bind).bind(cluster_uid).execute(&self.pool).await?.rows_affected() {
            0 => Err(OpenError::OtherCluster.into()),
            _ => Ok(()),
        }
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn bytes(&self) -> u64 {
        *self.bytes.borrow()
    }

    pub fn is_full(&self) -> bool {
        self.bytes() >= self.max_bytes
    }

    /// Returns once the intent is on disk. With `outcome`, both are written or neither.
    pub async fn intend(&self, intent: Intent, outcome: Option<Outcome>) -> Result<(), JournalError> {
        match self.custody {
            _ if !self.is_full() => {}
            // A service must not stay down for want of room, and each lowering has one rollback at most.
            _ if intent.pod_action() == Some(PodAction::RollBack) => {}
            // A record with no archive is soon trimmed, so it needs no room.
            Custody::JournalOnly if intent.manifest.is_empty() => {}
            Custody::JournalOnly => return Err(JournalError::FullOfArchives),
            Custody::JournalThenHub | Custody::HubOnly => return Err(JournalError::Full),
        }
        if intent.encoded_len() > LARGEST_ENTRY {
            return Err(JournalError::TooLarge);
        }
        let mut records = vec![Record::Intent(Box::new(intent))];
        records.extend(outcome.map(Record::Outcome));
        self.append(records).await
    }

    /// Even a full journal takes an outcome.
    pub async fn conclude(&self, mut outcome: Outcome) -> Result<(), JournalError> {
        if outcome.encoded_len() > LARGEST_ENTRY {
            outcome.manifest.clear();
        }
        self.append(vec![Record::Outcome(outcome)]).await
    }

    pub async fn note_handover(&self, handover: Handover) -> Result<(), JournalError> {
        self.append(vec![Record::Handover(handover)]).await
    }

    async fn append(&self, records: Vec<Record>) -> Result<(), JournalError> {
        let (done, result) = oneshot::channel();
        let _ = self.writes.send(PendingWrite { records, done }).await;
        result.await.unwrap_or_else(|_| Err(JournalError::Unwritable("the agent is stopping".into())))
    }

    /// Runs the writer. All the writes that arrive during one commit go into the next.
    pub async fn write(&self) -> Infallible {
        let mut queue = self.queue.lock().await;
        let mut commits_in_a_row = 0;
        let mut last_commit = Instant::now();
        loop {
            let mut writes = Vec::from_iter(queue.recv().await);
            commits_in_a_row = if last_commit.elapsed() < LINGER { commits_in_a_row + 1 } else { 0 };
            let _ = tokio::time::timeout(OUTCOMES_WAIT, gather_outcomes(&mut queue, &mut writes)).await;
            if commits_in_a_row > BUSY_AFTER {
                let _ = tokio::time::timeout(LINGER, gather_enough(&mut queue, &mut writes)).await;
            } else {
                tokio::task::yield_now().await;
            }
            writes.extend(std::iter::from_fn(|| queue.try_recv().ok()).take(QUEUE));
            self.commit_writes(writes).await;
            last_commit = Instant::now();
        }
    }

    /// Lets a test take the writer's place.
    #[cfg(test)]
    pub async fn next_write(&self) -> PendingWrite {
        self.queue.lock().await.recv().await.unwrap()
    }

    async fn commit_writes(&self, mut writes: Vec<PendingWrite>) {
        let mut changes = Changes::default();
        for write in &mut writes {
            for record in write.records.drain(..) {
                changes.add(record);
            }
        }
        let result = self.commit(changes).await.map_err(|error| JournalError::Unwritable(error.to_string()));
        for write in writes {
            write.finish(result.clone());
        }
    }

    async fn commit(&self, changes: Changes) -> sqlx::Result<()> {
        let added = changes.entry_bytes();
        let mut transaction = self.pool.begin().await?;
        let last_sequence = changes.write(&mut transaction).await?;
        // The size moves while the one connection is held, so that it always agrees with the table.
        self.bytes.send_modify(|bytes| *bytes += added);
        if let Err(error) = transaction.commit().await {
            self.subtract_bytes(added);
            return Err(error);
        }
        self.sequence.fetch_max(last_sequence, Ordering::Relaxed);
        Ok(())
    }

    fn subtract_bytes(&self, removed: u64) {
        self.bytes.send_modify(|bytes| *bytes = bytes.saturating_sub(removed));
    }

    /// The intents that have no outcome yet. An intent that cannot be read is forgotten, so that it does not keep the
    /// others from being settled. Its entry still goes to the hub, where the action stays unconfirmed.
    pub async fn open_intents(&self) -> sqlx::Result<Vec<Intent>> {
        let rows: Vec<(i64, Vec<u8>)> =
            sqlx::query_as("SELECT rowid, body FROM open_intents").fetch_all(&self.pool).await?;
        let mut intents = vec![];
        for (row_id, body) in rows {
            match Intent::decode(&*body) {
                Ok(intent) => intents.push(intent),
                Err(error) => {
                    tracing::error!(%error, "an open intent cannot be read, so its action stays unconfirmed");
                    sqlx::query("DELETE FROM open_intents WHERE rowid = ?").bind(row_id).execute(&self.pool).await?;
                }
            }
        }
        Ok(intents)
    }

    /// The oldest entries that are not acknowledged, and whether those are all. An entry that cannot be read goes
    /// without its record, and the hub shows it as a gap.
    pub async fn oldest(&self) -> sqlx::Result<(Vec<JournalEntry>, bool)> {
        self.entries_after(0).await
    }

    async fn entries_after(&self, sequence: u64) -> sqlx::Result<(Vec<JournalEntry>, bool)> {
        let query = "SELECT sequence, body FROM entries WHERE sequence > ? ORDER BY sequence";
        let mut rows = sqlx::query_as::<_, (u64, Vec<u8>)>(query).bind(sequence as i64).fetch(&self.pool);
        let mut batch = vec![];
        let mut size = 0;
        while size < BATCH_BYTES && batch.len() < BATCH_ENTRIES {
            let Some((sequence, body)) = rows.try_next().await? else { return Ok((batch, true)) };
            size += body.len();
            batch.push(JournalEntry { sequence, record: Message::decode(&*body).ok() });
        }
        Ok((batch, false))
    }

    /// Waits until there is an entry that is not acknowledged.
    pub async fn filled(&self) {
        let _ = self.bytes.subscribe().wait_for(|bytes| *bytes > 0).await;
    }

    /// Forgets the entries up to and including `sequence`.
    pub async fn acknowledge(&self, sequence: u64) -> sqlx::Result<()> {
        let mut connection = self.pool.acquire().await?;
        let forget = "DELETE FROM entries WHERE sequence <= ? RETURNING length(body)";
        let sizes: Vec<u64> = sqlx::query_scalar(forget).bind(sequence as i64).fetch_all(&mut *connection).await?;
        self.subtract_bytes(sizes.iter().sum());
        Ok(())
    }

    /// Waits until every entry is acknowledged.
    pub async fn drained(&self) {
        let _ = self.bytes.subscribe().wait_for(|bytes| *bytes == 0).await;
    }

    /// Waits until the hub has stored all that has been written so far.
    pub async fn uploaded(&self) -> Result<(), HubAway> {
        self.uplink.stored(self.sequence.load(Ordering::Relaxed)).await
    }

    /// Forgets entries that no hub has taken.
    async fn remove(&self, sequences: &[u64]) -> sqlx::Result<()> {
        let mut connection = self.pool.acquire().await?;
        let forget = "DELETE FROM entries WHERE sequence IN (SELECT value FROM json_each(?)) RETURNING length(body)";
        let sequences = serde_json::json!(sequences).to_string();
        let sizes: Vec<u64> = sqlx::query_scalar(forget).bind(sequences).fetch_all(&mut *connection).await?;
        if !sizes.is_empty() {
            self.subtract_bytes(sizes.iter().sum());
        }
        Ok(())
    }
}

/// Returns at the first write that is no outcome.
async fn gather_outcomes(queue: &mut mpsc::Receiver<PendingWrite>, writes: &mut Vec<PendingWrite>) {
    while writes.len() < QUEUE && writes.last().is_some_and(PendingWrite::is_outcome) {
        let Some(write) = queue.recv().await else { return };
        writes.push(write);
    }
}

async fn gather_enough(queue: &mut mpsc::Receiver<PendingWrite>, writes: &mut Vec<PendingWrite>) {
    while writes.len() < ENOUGH_WRITES {
        let is_closed = queue.recv_many(writes, ENOUGH_WRITES).await == 0;
        if is_closed {
            return;
        }
    }
}
