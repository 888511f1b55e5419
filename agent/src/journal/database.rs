//! The journal's SQLite file: its schema, the lock on its directory, and the transaction that appends records.

use std::{
    fs::{DirBuilder, File, TryLockError},
    io,
    os::unix::fs::DirBuilderExt,
    path::Path,
};

use prost::Message;
use shipshape_proto::v1::{self, record::Record};
use sqlx::{
    QueryBuilder, SqliteConnection, SqlitePool,
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous},
};

pub const FILE: &str = "journal.db";
pub const VERSION: i64 = 1;
const SCHEMA: &str = "
    CREATE TABLE journal (id TEXT NOT NULL, cluster_uid TEXT);
    -- Each body is a shipshape.v1.Record. AUTOINCREMENT never gives a number twice.
    CREATE TABLE entries (sequence INTEGER PRIMARY KEY AUTOINCREMENT, body BLOB NOT NULL);
    -- Intents that have no outcome yet, each a shipshape.v1.Intent without its manifest and contents.
    CREATE TABLE open_intents (id TEXT PRIMARY KEY, body BLOB NOT NULL);
    PRAGMA user_version = 1;";

/// Each message follows "cannot use the journal in DIRECTORY".
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("another agent has it; give each its own --state-dir")]
    Locked,
    #[error("it has format version {0}, which needs a newer agent")]
    UnknownVersion(i64),
    #[error("it holds another cluster's records; give each cluster its own --state-dir")]
    OtherCluster,
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Sqlite(#[from] sqlx::Error),
}

/// Creates the directory if need be. The lock lasts until the file is dropped.
pub fn lock_directory(state_dir: &Path) -> Result<File, OpenError> {
    DirBuilder::new().recursive(true).mode(0o700).create(state_dir)?;
    let lock = File::create(state_dir.join("agent.lock"))?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => Err(OpenError::Locked),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}

/// The pool has one connection, so whoever holds that has the journal to itself.
pub async fn connect(state_dir: &Path) -> Result<SqlitePool, OpenError> {
    let options = SqliteConnectOptions::new()
        .filename(state_dir.join(FILE))
        .create_if_missing(true)
        // An entry can be megabytes long, so SQLite's thread does not read far ahead.
        .row_buffer_size(8)
        .journal_mode(SqliteJournalMode::Wal)
        .synchronous(SqliteSynchronous::Full);
    let pool = SqlitePoolOptions::new().max_connections(1).test_before_acquire(false).connect_with(options).await?;
    match sqlx::query_scalar("PRAGMA user_version").fetch_one(&pool).await? {
        0 => create_schema(&pool).await?,
        VERSION => {}
        other => return Err(OpenError::UnknownVersion(other)),
    }
    Ok(pool)
}

async fn create_schema(pool: &SqlitePool) -> sqlx::Result<()> {
    let mut transaction = pool.begin().await?;
    sqlx::raw_sql(SCHEMA).execute(&mut *transaction).await?;
    let id = uuid::Uuid::new_v4().to_string();
    sqlx::query("INSERT INTO journal (id) VALUES (?)").bind(id).execute(&mut *transaction).await?;
    transaction.commit().await
}

/// What the journal held when it was opened.
pub struct Summary {
    pub id: String,
    pub bytes: u64,
    pub last_sequence: u64,
}

pub async fn summarise(pool: &SqlitePool) -> sqlx::Result<Summary> {
    let query = "SELECT id, (SELECT coalesce(sum(length(body)), 0) FROM entries),
                 (SELECT coalesce(max(seq), 0) FROM sqlite_sequence) FROM journal";
    let (id, bytes, last_sequence) = sqlx::query_as(query).fetch_one(pool).await?;
    Ok(Summary { id, bytes, last_sequence })
}

struct OpenIntent {
    id: String,
    body: Vec<u8>,
}

/// The rows that one commit changes.
#[derive(Default)]
pub struct Changes {
    entries: Vec<Vec<u8>>,
    opened: Vec<OpenIntent>,
    closed_ids: Vec<String>,
}

impl Changes {
    pub fn add(&mut self, mut record: Record) {
        match &mut record {
            Record::Intent(intent) => {
                // The manifest and the contents may be large, and only the entry needs them.
                let manifest = std::mem::take(&mut intent.manifest);
                let contents = std::mem::take(&mut intent.contents);
                self.opened.push(OpenIntent { id: intent.id.clone(), body: intent.encode_to_vec() });
                intent.manifest = manifest;
                intent.contents = contents;
            }
            Record::Outcome(outcome) => self.closed_ids.push(outcome.intent_id.clone()),
            Record::Handover(_) => {}
        }
        self.entries.push(v1::Record { record: Some(record) }.encode_to_vec());
    }

    pub fn entry_bytes(&self) -> u64 {
        self.entries.iter().map(|body| body.len() as u64).sum()
    }

    /// Returns the last entry's sequence number.
    ///
    /// Each query is a trip to SQLite's thread and back, so the statements go as one. Its text varies with the number of
    /// rows, so it is not worth caching.
    pub async fn write(self, transaction: &mut SqliteConnection) -> sqlx::Result<u64> {
        let mut query = QueryBuilder::new("");
        if !self.opened.is_empty() {
            query.push("INSERT INTO open_intents ");
            query.push_values(self.opened, |mut row, intent| {
                row.push_bind(intent.id).push_bind(intent.body);
            });
            query.push(";");
        }
        if !self.closed_ids.is_empty() {
            query.push("DELETE FROM open_intents WHERE id IN (");
            let mut ids = query.separated(",");
            for id in self.closed_ids {
                ids.push_bind(id);
            }
            query.push(");");
        }
        query.push("INSERT INTO entries (body) ");
        query.push_values(self.entries, |mut row, body| {
            row.push_bind(body);
        });
        let appended = query.build().persistent(false).execute(transaction).await?;
        Ok(appended.last_insert_rowid() as u64)
    }
}
